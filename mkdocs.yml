site_name: rankcall
theme:
  name: mkdocs
  highlightjs: false  # It would be loaded from the network.
hooks: [docs/hooks.py]
exclude_docs: hooks.py
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Quick start: index.md
  - Launch:
      - launchers.md
      - several-nodes.md
      - clusters.md
      - cloud-and-docker.md
      - watch.md
      - overnight.md
  - Diagnose:
      - symptoms.md
      - Finding codes: codes/index.md
      - preflight.md
      - watchdog.md
      - training-checks.md
      - test.md
      - explain.md
  - Accelerator:
      - accelerator.md
      - migrating-from-accelerate.md
      - checkpoints.md
  - Reference:
      - reference.md
      - runs.md
      - limits.md
      - platforms.md
      - benchmarks.md
      - glossary.md
      - architecture.md
      - Contributing: CONTRIBUTING.md
      - Changelog: CHANGELOG.md
