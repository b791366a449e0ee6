# Tests of alerts.yml, for `promtool test rules`. Each shows one alert firing once, beside series for
# which it must not.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: 'swapmeet_state{volume="db", state="waiting"}'
        values: 1+0x35
      - series: 'swapmeet_state{volume="fine", state="waiting"}'
        values: 0+0x35
    promql_expr_test:
      - expr: count(ALERTS{alertname="SwapmeetVolumeStuck", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{ labels: "{}", value: 1 }]
  - interval: 1m
    input_series:
      - series: 'swapmeet_refused_writes_total{volume="db"}'
        values: 0+1x35
      - series: 'swapmeet_refused_writes_total{volume="fine"}'
        values: 3+0x35
    promql_expr_test:
      - expr: count(ALERTS{alertname="SwapmeetWritesRefused", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{ labels: "{}", value: 1 }]
  - interval: 1m
    input_series:
      - series: 'swapmeet_offload_paused{instance="a"}'
        values: 1+0x35
      - series: 'swapmeet_offload_paused{instance="fine"}'
        values: 0+0x35
    promql_expr_test:
      - expr: count(ALERTS{alertname="SwapmeetOffloadingPaused", alertstate="firing"})
        eval_time: 35m
        exp_samples: [{ labels: "{}", value: 1 }]
  - interval: 1m
    input_series:
      - series: 'swapmeet_up{volume="db"}'
        values: 0+0x35
      - series: 'swapmeet_up{volume="fine"}'
        values: 1+0x35
    promql_expr_test:
      - expr: count(ALERTS{alertname="SwapmeetWorkerDown", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{ labels: "{}", value: 1 }]
  - interval: 1m
    input_series:
      - series: 'up{job="swapmeet"}'
        values: 0+0x35
      - series: 'up{job="other"}'
        values: 0+0x35
    promql_expr_test:
      - expr: count(ALERTS{alertname="SwapmeetDaemonDown", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{ labels: "{}", value: 1 }]
  - interval: 1m
    input_series:
      - series: 'swapmeet_state{volume="db", state="degraded"}'
        values: 1+0x35
      - series: 'swapmeet_state{volume="fine", state="healthy"}'
        values: 1+0x35
    promql_expr_test:
      - expr: count(ALERTS{alertname="SwapmeetVolumeDegraded", alertstate="firing"})
        eval_time: 15m
        exp_samples: [{ labels: "{}", value: 1 }]
  - interval: 1m
    input_series:
      - series: 'memserver_volume_served{donor="a", volume="detached", id="1"}'
        values: 0+0x35
      - series: 'memserver_volume_state{donor="a", volume="detached", id="1", state="healthy"}'
        values: 0+0x35
      - series: 'memserver_volume_state{donor="a", volume="detached", id="1", state="degraded"}'
        values: 1+0x35
      - series: 'memserver_volume_state{donor="a", volume="detached", id="1", state="waiting"}'
        values: 0+0x35
      - series: 'memserver_volume_served{donor="a", volume="served", id="1"}'
        values: 1+0x35
      - series: 'memserver_volume_state{donor="a", volume="served", id="1", state="healthy"}'
        values: 0+0x35
      - series: 'memserver_volume_state{donor="a", volume="served", id="1", state="degraded"}'
        values: 1+0x35
      - series: 'memserver_volume_state{donor="a", volume="served", id="1", state="waiting"}'
        values: 0+0x35
      - series: 'memserver_volume_served{donor="a", volume="fine", id="1"}'
        values: 0+0x35
      - series: 'memserver_volume_state{donor="a", volume="fine", id="1", state="healthy"}'
        values: 1+0x35
      - series: 'memserver_volume_state{donor="a", volume="fine", id="1", state="degraded"}'
        values: 0+0x35
      - series: 'memserver_volume_state{donor="a", volume="fine", id="1", state="waiting"}'
        values: 0+0x35
      - series: 'memserver_volume_served{donor="outdated", volume="fine", id="1"}'
        values: 0+0x35
      - series: 'memserver_volume_state{donor="outdated", volume="fine", id="1", state="healthy"}'
        values: 0+0x35
      - series: 'memserver_volume_state{donor="outdated", volume="fine", id="1", state="degraded"}'
        values: 1+0x35
      - series: 'memserver_volume_state{donor="outdated", volume="fine", id="1", state="waiting"}'
        values: 0+0x35
    promql_expr_test:
      - expr: count(ALERTS{alertname="SwapmeetUnservedVolumeDegraded", alertstate="firing"})
        eval_time: 15m
        exp_samples: [{ labels: "{}", value: 1 }]
  - interval: 1m
    input_series:
      - series: 'memserver_volume_served{donor="a", volume="detached", id="1"}'
        values: 0+0x35
      - series: 'memserver_volume_state{donor="a", volume="detached", id="1", state="healthy"}'
        values: 0+0x35
      - series: 'memserver_volume_state{donor="a", volume="detached", id="1", state="degraded"}'
        values: 0+0x35
      - series: 'memserver_volume_state{donor="a", volume="detached", id="1", state="waiting"}'
        values: 1+0x35
      - series: 'memserver_volume_served{donor="a", volume="degraded", id="1"}'
        values: 0+0x35
      - series: 'memserver_volume_state{donor="a", volume="degraded", id="1", state="healthy"}'
        values: 0+0x35
      - series: 'memserver_volume_state{donor="a", volume="degraded", id="1", state="degraded"}'
        values: 1+0x35
      - series: 'memserver_volume_state{donor="a", volume="degraded", id="1", state="waiting"}'
        values: 0+0x35
    promql_expr_test:
      - expr: count(ALERTS{alertname="SwapmeetUnservedVolumeStuck", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{ labels: "{}", value: 1 }]
  - interval: 1m
    input_series:
      - series: 'memserver_key_file_broken{donor="a"}'
        values: 1+0x35
      - series: 'swapmeet_key_file_broken{volume="fine"}'
        values: 0+0x35
    promql_expr_test:
      - expr: count(ALERTS{alertname="SwapmeetKeyFileBroken", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{ labels: "{}", value: 1 }]
  - interval: 1m
    input_series:
      - series: 'memserver_key{donor="a", key="old"}'
        values: 1+0x1500
      - series: 'memserver_key{donor="b", key="new"}'
        values: 0+0x1500
    promql_expr_test:
      - expr: count(ALERTS{alertname="SwapmeetRotationUnfinished", alertstate="firing"})
        eval_time: 25h
        exp_samples: [{ labels: "{}", value: 1 }]
  - interval: 1m
    input_series:
      - series: 'swapmeet_checksum_errors_total{volume="db"}'
        values: 0+1x35
      - series: 'swapmeet_checksum_errors_total{volume="fine"}'
        values: 3+0x35
    promql_expr_test:
      - expr: count(ALERTS{alertname="SwapmeetCorruptCopies", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{ labels: "{}", value: 1 }]
  - interval: 1m
    input_series:
      - series: 'memserver_excess_bytes{donor="a"}'
        values: 4096+0x35
      - series: 'memserver_excess_bytes{donor="fine"}'
        values: 0+0x35
    promql_expr_test:
      - expr: count(ALERTS{alertname="SwapmeetDonorShort", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{ labels: "{}", value: 1 }]
  - interval: 1m
    input_series:
      - series: 'memserver_free_bytes{donor="a"}'
        values: 1+0x35
      - series: 'memserver_free_bytes{donor="b"}'
        values: 2+0x35
      - series: 'memserver_held_bytes{donor="a"}'
        values: 4+0x35
    promql_expr_test:
      - expr: count(ALERTS{alertname="SwapmeetPoolFull", alertstate="firing"})
        eval_time: 35m
        exp_samples: [{ labels: "{}", value: 1 }]
