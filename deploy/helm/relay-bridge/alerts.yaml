# Prometheus rules for the replicas of one prefix, scraped as one job. The chart fills in its own
# job; without the chart, load this file as it is and call the job relay-bridge.
groups:
  - name: relay-bridge
    rules:
      - alert: RelayBridgeDown
        expr: absent(relay_bridge_build_info{job="relay-bridge"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of the bridge answers Prometheus.
          runbook_url: docs/runbook.md#relaybridgedown

      - alert: RelayBridgeNoLeader
        expr: max by (namespace, job) (relay_bridge_leader{job="relay-bridge"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica leads, so no events or commands move.
          runbook_url: docs/runbook.md#relaybridgenoleader

      - alert: RelayBridgeAgentBlocked
        expr: max by (namespace, job, agent) (relay_bridge_agent_state{job="relay-bridge",state="blocked"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Agent {{ $labels.agent }} is stopped until someone acts.
          runbook_url: docs/runbook.md#relaybridgeagentblocked

      - alert: RelayBridgeAgentRetrying
        expr: max by (namespace, job, agent) (relay_bridge_agent_state{job="relay-bridge",state="retrying"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Agent {{ $labels.agent }} cannot get through to Relay.
          runbook_url: docs/runbook.md#relaybridgeagentretrying

      - alert: RelayBridgeBrokerDown
        expr: relay_bridge_broker_up{job="relay-bridge"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.instance }} has no working session with the broker.
          runbook_url: docs/runbook.md#relaybridgebrokerdown

      - alert: RelayBridgeBrokerFlapping
        expr: increase(relay_bridge_broker_sessions_total{job="relay-bridge"}[15m]) > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.instance }} keeps losing its session with the broker.
          runbook_url: docs/runbook.md#relaybridgebrokerflapping

      - alert: RelayBridgeUnsafeBrokerSettings
        expr: max by (namespace, job) (relay_bridge_broker_warnings{job="relay-bridge"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A setting of the broker breaks one of the bridge's guarantees.
          runbook_url: docs/runbook.md#relaybridgeunsafebrokersettings

      - alert: RelayBridgeEventsLate
        expr: |
          histogram_quantile(0.9,
            sum by (namespace, job, le) (rate(relay_bridge_event_age_seconds_bucket{job="relay-bridge"}[5m]))
          ) > 60
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Events reach the broker more than a minute after they happen.
          runbook_url: docs/runbook.md#relaybridgeeventslate

      # increase() would miss a gap that is found just after a start, before the first scrape.
      - alert: RelayBridgeGap
        expr: |
          max by (namespace, job, agent) (
            relay_bridge_gaps_total{job="relay-bridge"} > 0
            unless relay_bridge_gaps_total{job="relay-bridge"} == relay_bridge_gaps_total{job="relay-bridge"} offset 1h
          )
        labels: {severity: warning}
        annotations:
          summary: Events of agent {{ $labels.agent }} were missed, and history was read back.
          runbook_url: docs/runbook.md#relaybridgegap

      - alert: RelayBridgeWebhooksRefused
        expr: sum by (namespace, job, agent) (rate(relay_bridge_webhook_signatures_refused_total{job="relay-bridge"}[5m])) > 0
        for: 6m
        labels: {severity: warning}
        annotations:
          summary: Webhooks for agent {{ $labels.agent }} keep failing their signature or timestamp.
          runbook_url: docs/runbook.md#relaybridgewebhooksrefused

      # A large backlog is old by nature, and healthy while the agent sends. Even one conversation
      # sends 200 commands in under five minutes, so a smaller one that stays old is stuck.
      - alert: RelayBridgeCommandsStuck
        expr: |
          max by (namespace, job, agent) (relay_bridge_agent_oldest_command_age_seconds{job="relay-bridge"}) > 300
          unless (
            max by (namespace, job, agent) (relay_bridge_agent_commands_waiting{job="relay-bridge"}) > 200
            and sum by (namespace, job, agent) (rate(relay_bridge_commands_sent_total{job="relay-bridge"}[5m])) > 0
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Commands of agent {{ $labels.agent }} have waited for over five minutes, and make no progress.
          runbook_url: docs/runbook.md#relaybridgecommandsstuck

      # increase() would miss removals that are found before the first scrape.
      - alert: RelayBridgeMessagesRemoved
        expr: |
          max by (namespace, job) (
            relay_bridge_commands_removed_total{job="relay-bridge"} > 0
            unless relay_bridge_commands_removed_total{job="relay-bridge"} == relay_bridge_commands_removed_total{job="relay-bridge"} offset 1h
          ) or max by (namespace, job) (
            relay_bridge_inbox_events_removed_total{job="relay-bridge"} > 0
            unless relay_bridge_inbox_events_removed_total{job="relay-bridge"} == relay_bridge_inbox_events_removed_total{job="relay-bridge"} offset 1h
          )
        labels: {severity: critical}
        annotations:
          summary: The broker removed commands or inbox events while they waited.
          runbook_url: docs/runbook.md#relaybridgemessagesremoved

      - alert: RelayBridgeDeadLetters
        expr: max by (namespace, job) (relay_bridge_dead_letters{job="relay-bridge"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Dead letters are waiting for someone to redrive or drop them.
          runbook_url: docs/runbook.md#relaybridgedeadletters
