#!/usr/bin/env bash
# Unpacks Debian's arm64 Python into a folder for qemu, with the aarch64 wheels of the runtimes in
# the versions that PYTHON has. It installs nothing on this machine, and needs no root.
# Usage: arm_root.sh PYTHON FOLDER
set -euo pipefail
python=$1 root=$(realpath -m "$2")

apt=$(mktemp -d)
trap 'rm -rf "$apt"' EXIT
mkdir -p "$apt/lists/partial"
touch "$apt/status"
options=(-qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oAPT::Sandbox::User="$(id -un)"
  -oDir::State="$apt" -oDir::State::status="$apt/status" -oDir::Cache="$apt")
apt-get "${options[@]}" update
packages=$(apt-get "${options[@]}" install --simulate --no-install-recommends python3 libstdc++6 |
  awk '$1 == "Inst" { print $2 }')
(cd "$apt" && apt-get "${options[@]}" download $packages)

rm -rf "$root"
mkdir -p "$root/proc"
for each in "$apt"/*.deb; do dpkg --extract "$each" "$root"; done
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"
# ONNX Runtime crashes on the host's. This is a Neoverse N1.
cat >"$root/proc/cpuinfo" <<END
processor	: 0
Features	: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer	: 0x41
CPU architecture: 8
CPU variant	: 0x3
CPU part	: 0xd0c
CPU revision	: 1

END

version=$(readlink "$root/usr/bin/python3")
wheels=$("$python" -m pip freeze --disable-pip-version-check --exclude-editable |
  grep -iE '^(ai.edge.litert|onnxruntime|numpy)==')
"$python" -m pip install --quiet --disable-pip-version-check --no-deps --only-binary :all: \
  --platform=manylinux{_2_28,_2_27,2014}_aarch64 --python-version "${version#python}" \
  --target "$root/usr/lib/python3/dist-packages" $wheels
# Python would take seconds to do this under qemu.
"$python" -m compileall -qq "$root/usr/lib/$version" || true
