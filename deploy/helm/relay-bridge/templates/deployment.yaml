{{- include "relay-bridge.checks" . -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "relay-bridge.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      {{- include "relay-bridge.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "relay-bridge.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        checksum/config: {{ include "relay-bridge.config" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The preStop sleep, plus ten seconds for the bridge to stop, plus five to spare.
      terminationGracePeriodSeconds: {{ add .Values.preStopSeconds 15 }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
        - name: bridge
          image: {{ include "relay-bridge.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run]
          # Variables rather than flags, so that commands under `kubectl exec` see them too.
          env:
            - name: RELAY_BRIDGE_CONFIG
              value: /etc/relay-bridge/config/bridge.toml
            - name: RELAY_BRIDGE_ADMIN__LISTEN
              value: "{{ .Values.listenAddress }}:9464"
            - name: RELAY_BRIDGE_WEBHOOK__LISTEN
              value: "{{ .Values.listenAddress }}:8080"
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: admin
              containerPort: 9464
            {{- if .Values.webhook.enabled }}
            - name: webhook
              containerPort: 8080
            {{- end }}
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
                seconds: {{ .Values.preStopSeconds }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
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
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ include "relay-bridge.fullname" . }}
        - name: secrets
          secret:
            secretName: {{ .Values.existingSecret | quote }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "relay-bridge.selector" $ | nindent 14 }}
        {{- end }}
      {{- range $field := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
