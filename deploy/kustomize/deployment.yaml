# Generated from the Helm chart by deploy/kustomize/generate.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: relay-bridge
  labels:
    app.kubernetes.io/name: relay-bridge
    app.kubernetes.io/instance: "relay-bridge"
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: relay-bridge
      app.kubernetes.io/instance: "relay-bridge"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: relay-bridge
        app.kubernetes.io/instance: "relay-bridge"
        app.kubernetes.io/version: "0.1.0"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The preStop sleep, plus ten seconds for the bridge to stop, plus five to spare.
      terminationGracePeriodSeconds: 20
      securityContext:
        fsGroup: 65532
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: bridge
          image: "relay-bridge:0.1.0"
          imagePullPolicy: IfNotPresent
          args: [run]
          # Variables rather than flags, so that commands under `kubectl exec` see them too.
          env:
            - name: RELAY_BRIDGE_CONFIG
              value: /etc/relay-bridge/config/bridge.toml
            - name: RELAY_BRIDGE_ADMIN__LISTEN
              value: "0.0.0.0:9464"
            - name: RELAY_BRIDGE_WEBHOOK__LISTEN
              value: "0.0.0.0:8080"
          ports:
            - name: admin
              containerPort: 9464
          # /healthz depends on neither the broker nor Relay, so their outages restart no pod.
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 10
            timeoutSeconds: 5
          # A standby is ready too, so it holds up no rollout.
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 3
            timeoutSeconds: 3
          lifecycle:
            preStop:
              sleep:
                seconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 50m
              memory: 48Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # Mount whole folders: a file mounted by subPath would never see a rotated secret.
          volumeMounts:
            - name: config
              mountPath: /etc/relay-bridge/config
              readOnly: true
            - name: secrets
              mountPath: /etc/relay-bridge/secrets
              readOnly: true
      volumes:
        - name: config
          configMap:
            name: relay-bridge
        - name: secrets
          secret:
            secretName: "relay-bridge"
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: relay-bridge
              app.kubernetes.io/instance: "relay-bridge"
