# Prometheus rules for Chandler; docs/operations.md says what to do about each.
# They take one `namespace` and `job` to be one driver, as with the chart's ServiceMonitor.
groups:
  - name: chandler
    rules:
      - alert: ChandlerDown
        expr: |
          max by (namespace, job) (max_over_time(chandler_build_info[6h]))
            unless max by (namespace, job) (chandler_build_info)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.job }} answers.
      - alert: ChandlerNoLeader
        expr: |
          max by (namespace, job, name) (
            leader_election_master_status and on (namespace, job, instance) chandler_build_info
          ) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica holds the Lease {{ $labels.name }}.
      - alert: ChandlerAPIServiceUnavailable
        # This metric is kube-apiserver's. Widen the pattern if your --api-group does not match it.
        expr: max by (name) (aggregator_unavailable_apiservice{name=~".*chandler.*"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.name }} is unavailable, so no namespace can finish deleting."
      - alert: ChandlerDriverDisconnected
        expr: max by (namespace, job, instance) (chandler_driver_connected) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The driver beside {{ $labels.instance }} does not answer.
      - alert: ChandlerOperationsFailing
        # An operation leaves Backoff for each attempt, which must not restart the wait.
        expr: |
          max by (namespace, job, queue) (max_over_time(chandler_operations{phase="Backoff"}[5m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Operations in the {{ $labels.queue }} queue keep failing.
      - alert: ChandlerQueueBacklog
        expr: max by (namespace, job, queue) (chandler_queue_oldest_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Operations in the {{ $labels.queue }} queue wait over five minutes for a worker.
      - alert: ChandlerOperationsBlocked
        # Most of Chandler's timed waits end within a minute. The others wait for something to be mended.
        expr: max by (namespace, job, queue, reason) (chandler_blocked_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Chandler has held back an operation in the {{ $labels.queue }} queue for ten minutes, as {{ $labels.reason }}.
      - alert: ChandlerPossibleLeak
        # The counter keeps the alert up when the leader that had the row is gone.
        expr: |
          max by (namespace, job) (chandler_possible_leaks) > 0
            or sum by (namespace, job) (increase(chandler_possible_leaks_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} gave up a request that may have left a volume or a snapshot behind."
      - alert: ChandlerJournalUnavailable
        expr: min by (namespace, job) (chandler_journal_available) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has no journal, so a crash can leak volumes."
      - alert: ChandlerJournalUnreadable
        expr: max by (namespace, job) (chandler_journal_unreadable_objects) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} cannot read some of its journal."
      - alert: ChandlerCleanupStuck
        expr: max by (namespace, job) (chandler_cleanups) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A volume whose claim is gone has not been settled for an hour.
      - alert: ChandlerCertificateExpiring
        expr: |
          min by (namespace, job) (chandler_api_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The API of {{ $labels.job }} has no certificate that lasts another week.
      - alert: ChandlerCapacityStale
        expr: sum by (namespace, job, class) (chandler_capacity_segments{state!="Fresh"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The capacity of {{ $labels.class }} is out of date.
      - alert: ChandlerCapacityUnpublished
        expr: |
          max by (namespace, job) (
            (csistoragecapacities_desired_goal - csistoragecapacities_desired_current)
              and on (namespace, job, instance) chandler_build_info
          ) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The scheduler lacks some capacity objects of {{ $labels.job }}.
      - alert: ChandlerPoolNearlyFull
        expr: max by (namespace, job, class) (chandler_pool_fullest_ratio) >= 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A pool of {{ $labels.class }} is {{ $value | humanizePercentage }} full.
      - alert: ChandlerPoolFillingUp
        # The forecast moves with a sample every half hour, so the wait covers two more of them.
        expr: min by (namespace, job, class) (chandler_pool_soonest_full_seconds) < 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A pool of {{ $labels.class }} will be full within a day at its recent rate.
