#!/usr/bin/env bash
# Usage: base_image.sh NAME
# Builds a nearly empty image, and prints the host's folders that must be mounted into it. With them
# it substitutes for the PyTorch image, without a registry and without copying gigabytes.
set -euo pipefail
python=$REPO/.venv/bin/python
root=$(mktemp -d "$WORK/image.XXXXXX")
mkdir -p "$root"/{etc,usr,tmp,home,workspace,var/log}
chmod 755 "$root"
chmod 1777 "$root/tmp"
for folder in bin sbin lib lib64; do ln -s "usr/$folder" "$root/$folder"; done
echo 'root:x:0:0::/root:/bin/sh' >"$root/etc/passwd"
echo 'root:x:0:' >"$root/etc/group"
cp /etc/ld.so.cache "$root/etc/"

# A writable environment that sees torch, but not the checkout's editable ddp_tutorial.
"$python" -m venv --without-pip "$root/opt/venv"
packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
echo "$packages" >"$root/opt/venv/${packages#"$REPO/.venv/"}/host.pth"
printf '#!/bin/sh\nexec python -m torch.distributed.run "$@"\n' >"$root/opt/venv/bin/torchrun"
chmod +x "$root/opt/venv/bin/torchrun"

mounts=(/usr "$packages" "$("$python" -c 'import sys; print(sys.base_prefix)')")
mkdir -p "${mounts[@]/#/$root}"

container=$(buildah from scratch)
buildah copy --quiet "$container" "$root" / >/dev/null
buildah config --env PATH=/opt/venv/bin:/usr/sbin:/usr/bin --workingdir /workspace \
    --env PIP_NO_INDEX=1 --env PIP_NO_BUILD_ISOLATION=0 --cmd 'sleep infinity' "$container"
buildah commit --quiet --rm "$container" "$1" >/dev/null
printf '%s\n' "${mounts[@]}" | sort -u
