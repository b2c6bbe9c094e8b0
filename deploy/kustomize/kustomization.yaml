# A base. An overlay names the image and replaces bridge.toml; docs/kubernetes.md has one.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - poddisruptionbudget.yaml
configMapGenerator:
  - name: relay-bridge
    files: [bridge.toml]
