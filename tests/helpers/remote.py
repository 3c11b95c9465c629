"""Uses the runtimes of another Python as if they were this one's. Run there, it serves them.

Arrays, enums and plain values are copied. The runtimes' other objects stay there, behind handles.
"""

import importlib
import io
import itertools
import os
import pickle
import subprocess
import sys


def send(stream, message, handle_of):
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, 4)
    pickler.persistent_id = handle_of
    pickler.dump(message)
    stream.write(buffer.getvalue())
    stream.flush()


def receive(stream, object_of):
    unpickler = pickle.Unpickler(stream)
    unpickler.persistent_load = object_of
    return unpickler.load()


class Remote:
    def __init__(self, python, handle):
        vars(self).update(_python=python, _handle=handle)

    def __getattr__(self, name):
        return self._python.call(getattr, self, name)

    def __setattr__(self, name, value):
        self._python.call(setattr, self, name, value)

    def __delattr__(self, name):
        self._python.call(delattr, self, name)

    def __call__(self, *args, **kwargs):
        return self._python.call(self, *args, **kwargs)

    def __del__(self):
        self._python.unused.append(self._handle)


class OtherPython:
    def __init__(self, command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process, self.unused = subprocess.Popen([*command, "-I", __file__], **pipes), []

    def call(self, function, /, *args, **kwargs):
        unused, self.unused = self.unused, []
        request = function, args, kwargs, unused
        send(self.process.stdin, request, lambda x: x._handle if type(x) is Remote else None)
        result, error = receive(self.process.stdout, lambda handle: Remote(self, handle))
        if error is not None:
            raise error
        return result

    def module(self, name):
        return self.call(importlib.import_module, name)


def serve():
    objects, handles = {}, itertools.count()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # The runtimes may print.

    def handle_of(value):
        kind = type(value)
        is_code = kind.__name__ in ("module", "method") or kind.__name__.startswith("pybind")
        origin = (value if kind.__name__ in ("type", "function") else kind).__module__
        is_enum = hasattr(kind, "__members__") or hasattr(value, "__members__")
        if is_enum or not (is_code or origin.startswith(("onnxruntime", "ai_edge_litert"))):
            return None
        objects[handle := next(handles)] = value
        return handle

    while sys.stdin.buffer.peek(1):
        function, args, kwargs, unused = receive(sys.stdin.buffer, objects.__getitem__)
        try:
            reply = function(*args, **kwargs), None
        except Exception as error:
            reply = (
                None,
                error if type(error).__module__ == "builtins" else RuntimeError(str(error)),
            )
        for handle in unused:
            del objects[handle]
        send(replies, reply, handle_of)


if __name__ == "__main__":
    serve()
