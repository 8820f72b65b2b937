apiVersion: v2
name: plimsoll
description: A server for large language models that, once ready, does not run out of memory
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
