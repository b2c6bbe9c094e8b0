# A Kustomize base. Your overlay names the image and replaces bridge.toml: see docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - poddisruptionbudget.yaml
configMapGenerator:
  - name: relay-bridge
    files: [bridge.toml]
