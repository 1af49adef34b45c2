# Prometheus alert rules for shunt. `shunt health` gives the same reasons, at the same thresholds.
groups:
  - name: shunt
    rules:
      - alert: ShuntDown
        expr: up{job="shunt"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "shunt on {{ $labels.instance }} does not answer"

      - alert: ShuntDriveFailed
        expr: shunt_drive_failed == 1 or shunt_drive_warning{kind=~"reliability|read-only|backup"} == 1
        labels: { severity: critical }
        annotations:
          summary: "Drive {{ $labels.serial }} on {{ $labels.instance }} has failed or is failing"

      - alert: ShuntDriveWorn
        expr: shunt_drive_wear_ratio >= 0.9 or shunt_drive_warning{kind="spare"} == 1
        labels: { severity: warning }
        annotations:
          summary: "Drive {{ $labels.serial }} on {{ $labels.instance }} is near the end of its life"

      - alert: ShuntDriveHot
        expr: shunt_drive_temperature_celsius >= 70 or shunt_drive_warning{kind="temperature"} == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Drive {{ $labels.serial }} on {{ $labels.instance }} is too hot"

      - alert: ShuntPortDown
        expr: shunt_port_up == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "Port {{ $labels.port }} on {{ $labels.instance }} has lost its carrier, its lease or its RDMA device"

      - alert: ShuntCopyMode
        expr: shunt_port_copy_mode == 1
        labels: { severity: warning }
        annotations:
          summary: "Port {{ $labels.port }} on {{ $labels.instance }} is not zero-copy: `shunt health` says why"

      - alert: ShuntStateFull
        expr: shunt_state_available_bytes < 16 * 1024 * 1024
        labels: { severity: critical }
        annotations:
          summary: "The state folder on {{ $labels.instance }} is full or cannot be written"
