site_name: bittrue
strict: true
theme: readthedocs
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - install.md
  - tutorial.md
  - Devices:
      - cpus.md
      - microcontrollers.md
      - vendors.md
  - Guides:
      - models.md
      - transformers.md
      - accuracy.md
      - training.md
      - troubleshooting.md
      - migration.md
  - Reference:
      - command-line.md
      - targets.md
      - files.md
      - api.md
      - architecture.md
      - benchmarks.md
