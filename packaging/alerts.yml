# Example alerts for Prometheus. List this file under rule_files, and name the job that scrapes
# swapmeet's daemons "swapmeet", which the SwapmeetDaemonDown alert relies on.
groups:
  - name: swapmeet
    rules:
      - alert: SwapmeetVolumeStuck
        expr: swapmeet_state{state=~"waiting|failed"} == 1
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.volume }} on {{ $labels.instance }} is {{ $labels.state }}"
          description: "`swapmeet status` there says why."
      - alert: SwapmeetWritesRefused
        expr: increase(swapmeet_refused_writes_total[10m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.volume }} on {{ $labels.instance }} has refused writes"
          description: "It is past its --size, and the pool is full. Add a donor, or lend more."
      - alert: SwapmeetOffloadingPaused
        expr: swapmeet_offload_paused == 1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Offloading on {{ $labels.instance }} is paused"
          description: "`swapmeet status` there says why."
      - alert: SwapmeetWorkerDown
        expr: swapmeet_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The worker of {{ $labels.volume }} on {{ $labels.instance }} does not answer"
      - alert: SwapmeetDaemonDown
        expr: up{job="swapmeet"} == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The memserver or the borrower's parent at {{ $labels.instance }} does not answer"
      - alert: SwapmeetVolumeDegraded
        expr: swapmeet_state{state="degraded"} == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.volume }} on {{ $labels.instance }} lacks a copy"
          description: "The pool may have no room for repair. Add a donor, or lend more."
      # Donors also know the volumes that nobody serves. Each judges by its own record, which may be
      # out of date, so these alerts need every donor of the volume to agree.
      - alert: SwapmeetUnservedVolumeDegraded
        expr: >
          max by (volume, id) (memserver_volume_state{state="healthy"}) == 0
          and max by (volume, id) (memserver_volume_served) == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.volume }} is served by nobody, and is not healthy"
          description: "`swapmeet pool --check` says why."
      - alert: SwapmeetUnservedVolumeStuck
        expr: >
          max by (volume, id) (memserver_volume_state{state=~"healthy|degraded"}) == 0
          and max by (volume, id) (memserver_volume_served) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.volume }} is served by nobody, and some of its pages are out of reach"
          description: "`swapmeet pool --check` says why."
      - alert: SwapmeetKeyFileBroken
        expr: memserver_key_file_broken == 1 or swapmeet_key_file_broken == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The daemon at {{ $labels.instance }} cannot read its key file"
          description: "It goes on with the keys in its memory, but could not start again."
      - alert: SwapmeetRotationUnfinished
        expr: count(count by (key) (memserver_key)) > 1
        for: 24h
        labels: { severity: warning }
        annotations:
          summary: The donors have accepted more than one key for a day
          description: "`swapmeet doctor` says which step is safe next."
      - alert: SwapmeetCorruptCopies
        expr: increase(swapmeet_checksum_errors_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Copies of {{ $labels.volume }} have failed their checksums"
          description: "Check the donors' RAM and the network."
      - alert: SwapmeetDonorShort
        expr: memserver_excess_bytes > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.donor }} wants memory back, and no other donor has room"
      - alert: SwapmeetPoolFull
        expr: sum(memserver_free_bytes) < max(memserver_held_bytes)
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: The pool may lack the room to repair the loss of its fullest donor
