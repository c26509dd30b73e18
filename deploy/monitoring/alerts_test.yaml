# promtool test rules alerts_test.yaml
# Each alert is looked at twice: while it must stay quiet, and once it must fire.
rule_files: [alerts.yaml]
tests:
  - name: one replica may go, but not both
    interval: 1m
    input_series:
      - series: 'chandler_build_info{namespace="storage",job="disk",instance="a"}'
        values: 1+0x5 stale
      - series: 'chandler_build_info{namespace="storage",job="disk",instance="b"}'
        values: 1+0x20 stale
    alert_rule_test:
      - {alertname: ChandlerDown, eval_time: 20m}
      - alertname: ChandlerDown
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: storage, job: disk}
            exp_annotations:
              summary: No replica of disk answers.

  - name: a standby is no cause, nor is another program's election
    interval: 1m
    input_series:
      - series: 'chandler_build_info{namespace="storage",job="disk",instance="a"}'
        values: 1+0x30
      - series: 'chandler_build_info{namespace="storage",job="disk",instance="b"}'
        values: 1+0x30
      - series: 'leader_election_master_status{namespace="storage",job="disk",instance="a",name="disk"}'
        values: 1+0x20 0+0x10
      - series: 'leader_election_master_status{namespace="storage",job="disk",instance="b",name="disk"}'
        values: 0+0x30
      - series: 'leader_election_master_status{namespace="storage",job="disk",instance="c",name="snapshots"}'
        values: 0+0x30
    alert_rule_test:
      - {alertname: ChandlerNoLeader, eval_time: 20m}
      - alertname: ChandlerNoLeader
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: storage, job: disk, name: disk}
            exp_annotations:
              summary: No replica holds the Lease disk.

  - name: only our own APIService counts
    interval: 1m
    input_series:
      - series: 'aggregator_unavailable_apiservice{name="v1alpha1.live.chandler.dev"}'
        values: 0+0x10 1+0x10
      - series: 'aggregator_unavailable_apiservice{name="v1beta1.metrics.k8s.io"}'
        values: 1+0x20
    alert_rule_test:
      - {alertname: ChandlerAPIServiceUnavailable, eval_time: 10m}
      - alertname: ChandlerAPIServiceUnavailable
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: critical, name: v1alpha1.live.chandler.dev}
            exp_annotations:
              summary: v1alpha1.live.chandler.dev is unavailable, so no namespace can finish deleting.

  - name: a driver's restart is no cause
    interval: 1m
    input_series:
      - series: 'chandler_driver_connected{namespace="storage",job="disk",instance="a"}'
        values: 1 0 0 1+0x7 0+0x10
    alert_rule_test:
      - {alertname: ChandlerDriverDisconnected, eval_time: 10m}
      - alertname: ChandlerDriverDisconnected
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: storage, job: disk, instance: a}
            exp_annotations:
              summary: The driver beside a does not answer.

  - name: one failure is no cause, and a retry hides no lasting one
    interval: 1m
    input_series:
      - series: 'chandler_operations{namespace="storage",job="disk",instance="a",queue="delete",phase="Backoff"}'
        values: 1 0+0x29 1+0x9 0 1+0x19
      - series: 'chandler_operations{namespace="storage",job="disk",instance="a",queue="provision",phase="WaitingForConsumer"}'
        values: 5+0x60
    alert_rule_test:
      - {alertname: ChandlerOperationsFailing, eval_time: 25m}
      - alertname: ChandlerOperationsFailing
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: storage, job: disk, queue: delete}
            exp_annotations:
              summary: Operations in the delete queue keep failing.

  - name: a wait counts from five minutes on
    interval: 1m
    input_series:
      - series: 'chandler_queue_oldest_seconds{namespace="storage",job="disk",instance="a",queue="attach"}'
        values: 0+60x20
    alert_rule_test:
      - {alertname: ChandlerQueueBacklog, eval_time: 10m}
      - alertname: ChandlerQueueBacklog
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: storage, job: disk, queue: attach}
            exp_annotations:
              summary: Operations in the attach queue wait over five minutes for a worker.

  - name: a takeover may block for a minute, but a wait that never ends is told
    interval: 1m
    input_series:
      - series: 'chandler_blocked_seconds{namespace="storage",job="disk",instance="a",queue="detach",reason="AwaitingTakeover"}'
        values: 60+0x20
      - series: 'chandler_blocked_seconds{namespace="storage",job="disk",instance="a",queue="delete",reason="InTreeVolume"}'
        values: 0+60x15 stale
    alert_rule_test:
      - {alertname: ChandlerOperationsBlocked, eval_time: 9m}
      - alertname: ChandlerOperationsBlocked
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: storage, job: disk, queue: delete, reason: InTreeVolume}
            exp_annotations:
              summary: Chandler has held back an operation in the delete queue for ten minutes, as InTreeVolume.
      - {alertname: ChandlerOperationsBlocked, eval_time: 17m}

  - name: a possible leak is told for an hour, even if its leader goes
    interval: 1m
    input_series:
      - series: 'chandler_possible_leaks{namespace="storage",job="disk",instance="a"}'
        values: 0+0x10 1+0x5 stale
      - series: 'chandler_possible_leaks_total{namespace="storage",job="disk",instance="a"}'
        values: 0+0x10 1+0x5 stale
    alert_rule_test:
      - {alertname: ChandlerPossibleLeak, eval_time: 10m}
      - alertname: ChandlerPossibleLeak
        eval_time: 12m
        exp_alerts: &leak
          - exp_labels: {severity: warning, namespace: storage, job: disk}
            exp_annotations:
              summary: disk gave up a request that may have left a volume or a snapshot behind.
      - {alertname: ChandlerPossibleLeak, eval_time: 60m, exp_alerts: *leak}
      - {alertname: ChandlerPossibleLeak, eval_time: 75m}

  - name: the journal goes away
    interval: 1m
    input_series:
      - series: 'chandler_journal_available{namespace="storage",job="disk",instance="a"}'
        values: 1+0x20 0+0x20
    alert_rule_test:
      - {alertname: ChandlerJournalUnavailable, eval_time: 20m}
      - alertname: ChandlerJournalUnavailable
        eval_time: 37m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: storage, job: disk}
            exp_annotations:
              summary: disk has no journal, so a crash can leak volumes.

  - name: a newer version has written to the journal
    interval: 1m
    input_series:
      - series: 'chandler_journal_unreadable_objects{namespace="storage",job="disk",instance="a"}'
        values: 0+0x20 1+0x20
    alert_rule_test:
      - {alertname: ChandlerJournalUnreadable, eval_time: 20m}
      - alertname: ChandlerJournalUnreadable
        eval_time: 37m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: storage, job: disk}
            exp_annotations:
              summary: disk cannot read some of its journal.

  - name: a cleanup may take a while
    interval: 1m
    input_series:
      - series: 'chandler_cleanups{namespace="storage",job="disk",instance="a"}'
        values: 1+0x30 0 1+0x70
    alert_rule_test:
      - {alertname: ChandlerCleanupStuck, eval_time: 65m}
      - alertname: ChandlerCleanupStuck
        eval_time: 95m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: storage, job: disk}
            exp_annotations:
              summary: A volume whose claim is gone has not been settled for an hour.

  - name: the certificate enters its last week after half an hour
    interval: 1m
    input_series:
      - series: 'chandler_api_certificate_expiry_timestamp_seconds{namespace="storage",job="disk",instance="a"}'
        values: 606600+0x60
    alert_rule_test:
      - {alertname: ChandlerCertificateExpiring, eval_time: 40m}
      - alertname: ChandlerCertificateExpiring
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: storage, job: disk}
            exp_annotations:
              summary: The API of disk has no certificate that lasts another week.

  - name: a failed poll or two is no cause
    interval: 1m
    input_series:
      - series: 'chandler_capacity_segments{namespace="storage",job="disk",instance="a",class="fast",state="Stale"}'
        values: 1 1 0+0x20 2+0x20
      - series: 'chandler_capacity_segments{namespace="storage",job="disk",instance="a",class="fast",state="Fresh"}'
        values: 3+0x45
    alert_rule_test:
      - {alertname: ChandlerCapacityStale, eval_time: 20m}
      - alertname: ChandlerCapacityStale
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: storage, job: disk, class: fast}
            exp_annotations:
              summary: The capacity of fast is out of date.

  - name: objects may lag for a moment
    interval: 1m
    input_series:
      - series: 'csistoragecapacities_desired_goal{namespace="storage",job="disk",instance="a"}'
        values: 6+0x45
      - series: 'csistoragecapacities_desired_current{namespace="storage",job="disk",instance="a"}'
        values: 0 3 6+0x20 4+0x20
      - series: 'chandler_build_info{namespace="storage",job="disk",instance="a"}'
        values: 1+0x45
    alert_rule_test:
      - {alertname: ChandlerCapacityUnpublished, eval_time: 20m}
      - alertname: ChandlerCapacityUnpublished
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: storage, job: disk}
            exp_annotations:
              summary: The scheduler lacks some capacity objects of disk.

  - name: the fullest pool counts, whichever per-node instance has it
    interval: 1m
    input_series:
      - series: 'chandler_pool_fullest_ratio{namespace="storage",job="disk",instance="a",class="fast"}'
        values: 0.95 0.95 0.89+0x20 0.92+0x20
      - series: 'chandler_pool_fullest_ratio{namespace="storage",job="disk",instance="b",class="fast"}'
        values: 0.1+0x45
    alert_rule_test:
      - {alertname: ChandlerPoolNearlyFull, eval_time: 20m}
      - alertname: ChandlerPoolNearlyFull
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: storage, job: disk, class: fast}
            exp_annotations:
              summary: A pool of fast is 92% full.

  - name: a forecast must stay under a day for an hour
    interval: 1m
    input_series:
      - series: 'chandler_pool_soonest_full_seconds{namespace="storage",job="disk",instance="a",class="fast"}'
        values: 7200+0x30 31536000+0x30 87000-60x90
      - series: 'chandler_pool_soonest_full_seconds{namespace="storage",job="disk",instance="a",class="cold"}'
        values: 31536000+0x150
    alert_rule_test:
      - {alertname: ChandlerPoolFillingUp, eval_time: 30m}
      - {alertname: ChandlerPoolFillingUp, eval_time: 125m}
      - alertname: ChandlerPoolFillingUp
        eval_time: 140m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: storage, job: disk, class: fast}
            exp_annotations:
              summary: A pool of fast will be full within a day at its recent rate.
