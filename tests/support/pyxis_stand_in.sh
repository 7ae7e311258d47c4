#!/bin/bash
# An srun that takes Pyxis's --container-image, --container-mounts and --container-workdir, as Pyxis's source does:
# - A task gets a new, writable root that is thrown away, and sees nothing else of the host but its mounts.
# - Only the last --container-mounts counts.
# - Without --container-workdir a task starts in the image's own folder.
# - The image's variables replace the host's.
# An image is a folder whose `bin` goes on PATH, and whose file `borrows` lists the host's folders that it is made of.
set -e

show() {
  mkdir -p "$root$2"
  mount --rbind "$1" "$root$2"
}

enter() {
  local image=$1 mounts=$2 workdir=$3 folder mount source target
  root=$(mktemp -d "$image/root.XXXXXX")
  mount --bind "$root" "$root"
  mkdir "$root/workspace" "$root/tmp" "$root/host"
  cp -r "$image/bin" "$root/image-bin"
  while IFS= read -r folder; do
    show "$folder" "$folder"
  done < "$image/borrows"
  IFS=, read -r -a mounts <<< "$mounts"
  for mount in "${mounts[@]}"; do
    IFS=: read -r source target <<< "$mount"
    show "$source" "${target:-$source}"
  done
  cd "$root"
  pivot_root . host
  export PATH=/image-bin:/usr/bin:/bin LOCAL_WORLD_SIZE=2
  umount --lazy /host
  cd "$workdir"
  exec "${@:4}"
}

if [[ $1 == enter ]]; then
  enter "${@:2}"
fi

options=() image='' mounts='' workdir=/workspace
while [[ $1 == -* ]]; do
  case $1 in
    --container-image=*) image=${1#*=} ;;
    --container-mounts=*) mounts=${1#*=} ;;
    --container-workdir=*) workdir=${1#*=} ;;
    *) options+=("$1") ;;
  esac
  shift
done
exec /usr/bin/srun "${options[@]}" unshare --mount bash "$0" enter "$image" "$mounts" "$workdir" "$@"
