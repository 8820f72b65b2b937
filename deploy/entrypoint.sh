#!/bin/sh
# A container runtime sets HOSTNAME to the container's name, over any value in the image. Plimsoll
# would then listen on loopback alone, where a published port cannot reach it. An address stays.
case ${HOSTNAME-} in
  *:*) ;;
  *[!0-9.]*) export HOSTNAME=0.0.0.0 ;;
  *.*.*.*) ;;
  *) export HOSTNAME=0.0.0.0 ;;
esac
exec plimsoll serve "$@"
