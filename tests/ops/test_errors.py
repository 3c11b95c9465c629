import pytest

from error_table import ERRORS


@pytest.mark.parametrize(
    ("exception", "words", "call"), ERRORS, ids=[words for _, words, _ in ERRORS]
)
def test_bad_call(exception, words, call):
    with pytest.raises(exception, match=words):
        call()
