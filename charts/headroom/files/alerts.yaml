# Prometheus alert rules. They expect each target to have a `node` label, as the chart's PodMonitor gives it.
groups:
  - name: headroom
    rules:
      - alert: HeadroomVolumeAbnormal
        expr: headroom_volume_abnormal == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The volume of claim {{ $labels.namespace }}/{{ $labels.claim }} on {{ $labels.node }} is abnormal."
          description: "Run `headroom volumes` in the driver's pod on that node to see why."
      - alert: HeadroomDiskMissing
        expr: headroom_group_missing_disks > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Group {{ $labels.volume_group }} on {{ $labels.node }} lacks {{ $value }} of its disks."
          description: "Run `headroom disks` in the driver's pod on that node to see which. Bring it back, or run `headroom replace`."
      - alert: HeadroomDiskWorkStuck
        expr: headroom_disk_work_stuck == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The work on the disks of group {{ $labels.volume_group }} on {{ $labels.node }} cannot go on."
          description: "Run `headroom disks` in the driver's pod on that node to see what it waits for."
      - alert: HeadroomDiskWorkStalled
        expr: >-
          changes(headroom_disk_work_remaining_bytes[30m]) == 0
          and on (node, volume_group) min_over_time(headroom_disk_work[30m]) > 0
          and on (node, volume_group) headroom_disk_work_stuck == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The work on the disks of group {{ $labels.volume_group }} on {{ $labels.node }} is making no progress."
          description: "Look for a failing disk in the driver's and the kernel's logs."
      - alert: HeadroomScrubFoundMismatches
        expr: headroom_volume_scrub_mismatches > 0
        labels: {severity: warning}
        annotations:
          summary: "The legs of the volume of claim {{ $labels.namespace }}/{{ $labels.claim }} on {{ $labels.node }} differ."
          description: "Check its data. Then run `headroom scrub {{ $labels.volume }} --repair` in the driver's pod on that node."
      - alert: HeadroomClassAlmostFull
        expr: headroom_class_available_bytes / (headroom_class_total_bytes > 0) < 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Class {{ $labels.class }} on {{ $labels.node }} has {{ $value | humanizePercentage }} available."
          description: "Run `headroom explain {{ $labels.class }}` in the driver's pod on that node to see why."
      - alert: HeadroomClassNearVolumeLimit
        expr: headroom_class_volumes / (headroom_class_max_volumes > 0) >= 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Class {{ $labels.class }} on {{ $labels.node }} is at {{ $value | humanizePercentage }} of its volume limit."
          description: "Raise maxVolumes, or delete volumes or snapshots."
      - alert: HeadroomThinPoolDataFilling
        expr: headroom_thin_pool_data_ratio > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The thin pool of class {{ $labels.class }} on {{ $labels.node }} is {{ $value | humanizePercentage }} full."
          description: "Writes to its volumes fail once it is full. Run `headroom explain {{ $labels.class }}` in the driver's pod on that node to see how to give this pool room. `headroom volumes` and the metric headroom_thin_volume_used_bytes show which volumes fill it."
      - alert: HeadroomThinPoolMetadataFilling
        expr: headroom_thin_pool_metadata_ratio > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The metadata of the thin pool of class {{ $labels.class }} on {{ $labels.node }} is {{ $value | humanizePercentage }} full."
          description: "A pool whose metadata is full takes no more writes. Run `headroom explain {{ $labels.class }}` in the driver's pod on that node to see how to give this pool room."
      - alert: HeadroomThinPoolAlmostFull
        expr: headroom_thin_pool_data_ratio > 0.95 or headroom_thin_pool_metadata_ratio > 0.95
        labels: {severity: critical}
        annotations:
          summary: "Writes to class {{ $labels.class }} on {{ $labels.node }} are about to fail: its thin pool is {{ $value | humanizePercentage }} full."
          description: "Run `headroom explain {{ $labels.class }}` in the driver's pod on that node to see how to give this pool room, and do that now. `headroom volumes` and the metric headroom_thin_volume_used_bytes show which volumes fill it."
      - alert: HeadroomJobsStalled
        expr: min_over_time(headroom_jobs[30m]) > 0 and changes(headroom_job_remaining_bytes[30m]) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.kind }} on {{ $labels.node }} is making no progress."
          description: "Its space stays taken until it ends. Look for a failing disk in the driver's and the kernel's logs."
      - alert: HeadroomCallsFailing
        # The other codes are answers to the request, such as "no room", and no fault of the node.
        expr: sum by (node, method) (increase(headroom_calls_total{code=~"INTERNAL|UNKNOWN|UNAVAILABLE|DEADLINE_EXCEEDED"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.method }} keeps failing on {{ $labels.node }}."
          description: "The driver's log has the error of each call."
