# promtool test rules deploy/monitoring/alerts.test.yaml
rule_files: [../helm/relay-bridge/alerts.yaml]
tests:
  - name: One replica left is not down, and none is
    interval: 1m
    input_series:
      - series: relay_bridge_build_info{job="relay-bridge",instance="a"}
        values: 1x2 stale
      - series: relay_bridge_build_info{job="relay-bridge",instance="b"}
        values: 1x10 stale
    alert_rule_test:
      - {alertname: RelayBridgeDown, eval_time: 9m, exp_alerts: []}
      - alertname: RelayBridgeDown
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: critical, job: relay-bridge}
            exp_annotations:
              summary: No replica of the bridge answers Prometheus.
              runbook_url: docs/runbook.md#relaybridgedown

  - name: A handover is no alert, and a lasting vacancy is
    interval: 1m
    input_series:
      - series: relay_bridge_leader{job="relay-bridge",instance="a"}
        values: 1x3 0x20
      - series: relay_bridge_leader{job="relay-bridge",instance="b"}
        values: 0x4 1x5 0x13
    alert_rule_test:
      - {alertname: RelayBridgeNoLeader, eval_time: 4m, exp_alerts: []}
      - {alertname: RelayBridgeNoLeader, eval_time: 9m, exp_alerts: []}
      - alertname: RelayBridgeNoLeader
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: critical, job: relay-bridge}
            exp_annotations:
              summary: No replica leads, so no events or commands move.
              runbook_url: docs/runbook.md#relaybridgenoleader

  - name: An agent that is blocked on the leader alone alerts
    interval: 1m
    input_series:
      - series: relay_bridge_agent_state{job="relay-bridge",instance="a",agent="support",state="blocked"}
        values: 0x4 1x10
      - series: relay_bridge_agent_state{job="relay-bridge",instance="b",agent="support",state="blocked"}
        values: 0x15
      - series: relay_bridge_agent_state{job="relay-bridge",instance="b",agent="support",state="working"}
        values: 1x15
    alert_rule_test:
      - {alertname: RelayBridgeAgentBlocked, eval_time: 6m, exp_alerts: []}
      - alertname: RelayBridgeAgentBlocked
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job: relay-bridge, agent: support}
            exp_annotations:
              summary: Agent support is stopped until someone acts.
              runbook_url: docs/runbook.md#relaybridgeagentblocked

  - name: A short outage of Relay is no alert, and a long one is
    interval: 1m
    input_series:
      - series: relay_bridge_agent_state{job="relay-bridge",instance="a",agent="support",state="retrying"}
        values: 1x5 0x3 1x15
    alert_rule_test:
      - {alertname: RelayBridgeAgentRetrying, eval_time: 5m, exp_alerts: []}
      - {alertname: RelayBridgeAgentRetrying, eval_time: 15m, exp_alerts: []}
      - alertname: RelayBridgeAgentRetrying
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, job: relay-bridge, agent: support}
            exp_annotations:
              summary: Agent support cannot get through to Relay.
              runbook_url: docs/runbook.md#relaybridgeagentretrying

  - name: Only the replica without a broker alerts
    interval: 1m
    input_series:
      - series: relay_bridge_broker_up{job="relay-bridge",instance="a"}
        values: 1x2 0x10
      - series: relay_bridge_broker_up{job="relay-bridge",instance="b"}
        values: 1x13
    alert_rule_test:
      - {alertname: RelayBridgeBrokerDown, eval_time: 6m, exp_alerts: []}
      - alertname: RelayBridgeBrokerDown
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, job: relay-bridge, instance: a}
            exp_annotations:
              summary: Replica a has no working session with the broker.
              runbook_url: docs/runbook.md#relaybridgebrokerdown

  - name: One reconnection is no alert, and one a minute is
    interval: 1m
    input_series:
      - series: relay_bridge_broker_sessions_total{job="relay-bridge",instance="a"}
        values: 1+1x30
      - series: relay_bridge_broker_sessions_total{job="relay-bridge",instance="b"}
        values: 1x10 2x20
    alert_rule_test:
      - {alertname: RelayBridgeBrokerFlapping, eval_time: 4m, exp_alerts: []}
      - alertname: RelayBridgeBrokerFlapping
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: relay-bridge, instance: a}
            exp_annotations:
              summary: Replica a keeps losing its session with the broker.
              runbook_url: docs/runbook.md#relaybridgebrokerflapping

  - name: Two replicas that see the same unsafe setting make one alert
    interval: 1m
    input_series:
      - series: relay_bridge_broker_warnings{job="relay-bridge",instance="a"}
        values: 0x10 1x15
      - series: relay_bridge_broker_warnings{job="relay-bridge",instance="b"}
        values: 0x10 1x15
    alert_rule_test:
      - {alertname: RelayBridgeUnsafeBrokerSettings, eval_time: 10m, exp_alerts: []}
      - alertname: RelayBridgeUnsafeBrokerSettings
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning, job: relay-bridge}
            exp_annotations:
              summary: A setting of the broker breaks one of the bridge's guarantees.
              runbook_url: docs/runbook.md#relaybridgeunsafebrokersettings

  - name: Prompt events are no alert, and late ones are
    interval: 1m
    input_series:
      - series: relay_bridge_event_age_seconds_bucket{job="relay-bridge",instance="a",le="1.024"}
        values: 0+60x15 900x25
      - series: relay_bridge_event_age_seconds_bucket{job="relay-bridge",instance="a",le="65.536"}
        values: 0+60x15 900x25
      - series: relay_bridge_event_age_seconds_bucket{job="relay-bridge",instance="a",le="262.144"}
        values: 0+60x41
      - series: relay_bridge_event_age_seconds_bucket{job="relay-bridge",instance="a",le="+Inf"}
        values: 0+60x41
    alert_rule_test:
      - {alertname: RelayBridgeEventsLate, eval_time: 15m, exp_alerts: []}
      - alertname: RelayBridgeEventsLate
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job: relay-bridge}
            exp_annotations:
              summary: Events reach the broker more than a minute after they happen.
              runbook_url: docs/runbook.md#relaybridgeeventslate

  - name: A gap from before the first scrape alerts for an hour
    interval: 1m
    input_series:
      - series: relay_bridge_gaps_total{job="relay-bridge",instance="a",agent="support"}
        values: _x10 1x90
      - series: relay_bridge_gaps_total{job="relay-bridge",instance="b",agent="support"}
        values: 0x100
    alert_rule_test:
      - {alertname: RelayBridgeGap, eval_time: 5m, exp_alerts: []}
      - alertname: RelayBridgeGap
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, job: relay-bridge, agent: support}
            exp_annotations:
              summary: Events of agent support were missed, and history was read back.
              runbook_url: docs/runbook.md#relaybridgegap
      - {alertname: RelayBridgeGap, eval_time: 75m, exp_alerts: []}

  - name: One stray request is no alert, and steady refusals are
    interval: 1m
    input_series:
      - series: relay_bridge_webhook_signatures_refused_total{job="relay-bridge",instance="a",agent="support"}
        values: 0x2 1x12 2+1x15
    alert_rule_test:
      - {alertname: RelayBridgeWebhooksRefused, eval_time: 7m, exp_alerts: []}
      - {alertname: RelayBridgeWebhooksRefused, eval_time: 9m, exp_alerts: []}
      - alertname: RelayBridgeWebhooksRefused
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: relay-bridge, agent: support}
            exp_annotations:
              summary: Webhooks for agent support keep failing their signature or timestamp.
              runbook_url: docs/runbook.md#relaybridgewebhooksrefused

  - name: A broadcast of three hours is no alert, nor is a change of leader during it
    interval: 1m
    input_series:
      - series: relay_bridge_agent_oldest_command_age_seconds{job="relay-bridge",instance="a",agent="sales"}
        values: 0+60x90 stale
      - series: relay_bridge_agent_commands_waiting{job="relay-bridge",instance="a",agent="sales"}
        values: 292000-1620x90 stale
      - series: relay_bridge_commands_sent_total{job="relay-bridge",instance="a",agent="sales"}
        values: 0+1620x90 stale
      - series: relay_bridge_agent_oldest_command_age_seconds{job="relay-bridge",instance="b",agent="sales"}
        values: _x91 5460+60x89 stale
      - series: relay_bridge_agent_commands_waiting{job="relay-bridge",instance="b",agent="sales"}
        values: _x91 144580-1620x89 stale
      - series: relay_bridge_commands_sent_total{job="relay-bridge",instance="b",agent="sales"}
        values: 0x90 1620+1620x89 146200x10
    alert_rule_test:
      - {alertname: RelayBridgeCommandsStuck, eval_time: 15m, exp_alerts: []}
      - {alertname: RelayBridgeCommandsStuck, eval_time: 92m, exp_alerts: []}
      - {alertname: RelayBridgeCommandsStuck, eval_time: 97m, exp_alerts: []}
      - {alertname: RelayBridgeCommandsStuck, eval_time: 180m, exp_alerts: []}
      - {alertname: RelayBridgeCommandsStuck, eval_time: 186m, exp_alerts: []}

  - name: One conversation's backlog is no alert, down to its last command
    interval: 1m
    input_series:
      - series: relay_bridge_agent_oldest_command_age_seconds{job="relay-bridge",instance="a",agent="sales"}
        values: 0+60x30 stale
      - series: relay_bridge_agent_commands_waiting{job="relay-bridge",instance="a",agent="sales"}
        values: 1630-54x30 stale
      - series: relay_bridge_commands_sent_total{job="relay-bridge",instance="a",agent="sales"}
        values: 0+54x30 1630x10
    alert_rule_test:
      - {alertname: RelayBridgeCommandsStuck, eval_time: 15m, exp_alerts: []}
      - {alertname: RelayBridgeCommandsStuck, eval_time: 30m, exp_alerts: []}
      - {alertname: RelayBridgeCommandsStuck, eval_time: 31m, exp_alerts: []}

  - name: A broadcast that stops alerts, though another agent sends
    interval: 1m
    input_series:
      - series: relay_bridge_agent_oldest_command_age_seconds{job="relay-bridge",instance="a",agent="sales"}
        values: 0+60x40
      - series: relay_bridge_agent_commands_waiting{job="relay-bridge",instance="a",agent="sales"}
        values: 292000-1620x20 259600x20
      - series: relay_bridge_commands_sent_total{job="relay-bridge",instance="a",agent="sales"}
        values: 0+1620x20 32400x20
      - series: relay_bridge_agent_oldest_command_age_seconds{job="relay-bridge",instance="a",agent="support"}
        values: 0+60x40
      - series: relay_bridge_agent_commands_waiting{job="relay-bridge",instance="a",agent="support"}
        values: 100000-1620x40
      - series: relay_bridge_commands_sent_total{job="relay-bridge",instance="a",agent="support"}
        values: 0+1620x40
    alert_rule_test:
      - {alertname: RelayBridgeCommandsStuck, eval_time: 27m, exp_alerts: []}
      - alertname: RelayBridgeCommandsStuck
        eval_time: 32m
        exp_alerts:
          - exp_labels: {severity: warning, job: relay-bridge, agent: sales}
            exp_annotations:
              summary: Commands of agent sales have waited for over five minutes, and make no progress.
              runbook_url: docs/runbook.md#relaybridgecommandsstuck

  - name: A busy agent is no alert, and one stuck conversation among the agent's others is
    interval: 1m
    input_series:
      - series: relay_bridge_agent_oldest_command_age_seconds{job="relay-bridge",instance="a",agent="support"}
        values: 20x10 60+60x15
      - series: relay_bridge_agent_commands_waiting{job="relay-bridge",instance="a",agent="support"}
        values: 5x26
      - series: relay_bridge_commands_sent_total{job="relay-bridge",instance="a",agent="support"}
        values: 0+300x26
    alert_rule_test:
      - {alertname: RelayBridgeCommandsStuck, eval_time: 10m, exp_alerts: []}
      - alertname: RelayBridgeCommandsStuck
        eval_time: 23m
        exp_alerts:
          - exp_labels: {severity: warning, job: relay-bridge, agent: support}
            exp_annotations:
              summary: Commands of agent support have waited for over five minutes, and make no progress.
              runbook_url: docs/runbook.md#relaybridgecommandsstuck

  - name: Each removal alerts for an hour, also one from before the first scrape
    interval: 1m
    input_series:
      - series: relay_bridge_commands_removed_total{job="relay-bridge",instance="a"}
        values: _x10 3x100
      - series: relay_bridge_inbox_events_removed_total{job="relay-bridge",instance="a"}
        values: _x10 0x80 2x20
    alert_rule_test:
      - {alertname: RelayBridgeMessagesRemoved, eval_time: 5m, exp_alerts: []}
      - alertname: RelayBridgeMessagesRemoved
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, job: relay-bridge}
            exp_annotations:
              summary: The broker removed commands or inbox events while they waited.
              runbook_url: docs/runbook.md#relaybridgemessagesremoved
      - {alertname: RelayBridgeMessagesRemoved, eval_time: 75m, exp_alerts: []}
      - alertname: RelayBridgeMessagesRemoved
        eval_time: 95m
        exp_alerts:
          - exp_labels: {severity: critical, job: relay-bridge}
            exp_annotations:
              summary: The broker removed commands or inbox events while they waited.
              runbook_url: docs/runbook.md#relaybridgemessagesremoved

  - name: Dead letters alert until they are gone
    interval: 1m
    input_series:
      - series: relay_bridge_dead_letters{job="relay-bridge",instance="a"}
        values: 0x5 3x10 0x5
    alert_rule_test:
      - {alertname: RelayBridgeDeadLetters, eval_time: 5m, exp_alerts: []}
      - alertname: RelayBridgeDeadLetters
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: relay-bridge}
            exp_annotations:
              summary: Dead letters are waiting for someone to redrive or drop them.
              runbook_url: docs/runbook.md#relaybridgedeadletters
      - {alertname: RelayBridgeDeadLetters, eval_time: 18m, exp_alerts: []}
