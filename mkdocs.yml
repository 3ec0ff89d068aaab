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
  - tutorial.md
  - Devices:
      - onnx-runtime.md
      - litert.md
      - microcontrollers.md
      - qualcomm.md
      - ti.md
      - amd.md
  - Models:
      - models.md
      - onnx-input.md
      - detectors.md
      - transformers.md
      - language-models.md
      - recurrent.md
  - Tasks:
      - accuracy.md
      - training.md
      - diagnosis.md
      - troubleshooting.md
      - migration.md
  - Explanations:
      - arithmetic.md
      - architecture.md
      - benchmarks.md
  - Reference:
      - api.md
      - command-line.md
      - targets.md
      - files.md
      - operators.md
      - glossary.md
