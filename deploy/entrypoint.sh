#!/bin/sh
# A container runtime sets HOSTNAME to the container's name, over any value in the image. Plimsoll
# would then listen on loopback alone, where a published port cannot reach it. So a machine's name
# opens every interface, and anything else is left for Plimsoll to use or refuse.
# vllm-tgis-adapter takes the address from HOST.
address=${MODEL_NAME:+${HOST-}}
case ${HOSTNAME-} in
  [Ll][Oo][Cc][Aa][Ll][Hh][Oo][Ss][Tt] | [Ll][Oo][Cc][Aa][Ll][Hh][Oo][Ss][Tt].) ;;
  *[!A-Za-z0-9._-]*) ;;
  *[!0-9.]*) export HOSTNAME="${address:-0.0.0.0}" ;;
  *.*) ;;
  *) export HOSTNAME="${address:-0.0.0.0}" ;;
esac

# SageMaker runs `IMAGE serve`, and calls port 8080 unless it names another. A PORT of 80 is only
# the image's default.
if [ "${1-}" = serve ]; then
  shift
  [ "${PORT:-80}" != 80 ] || export PORT="${SAGEMAKER_BIND_TO_PORT:-8080}"
fi
exec plimsoll serve "$@"
