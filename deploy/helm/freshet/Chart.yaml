apiVersion: v2
name: freshet
description: Freshet's operator, and a cluster that it looks after
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
