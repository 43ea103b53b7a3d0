site_name: kerasx
site_description: Drop-in pieces for Keras 3's model.fit, on TensorFlow, JAX and PyTorch.
strict: true
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn

theme:
  name: material
  font: false
  palette:
    primary: deep orange
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 2
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            members_order: source

nav:
  - Quickstart: index.md
  - Guides:
      - resume.md
      - again.md
      - command.md
      - nan.md
      - data.md
      - cloud.md
      - notebooks.md
      - custom-steps.md
      - combine-losses.md
      - freezing.md
      - fine-tuning.md
      - cycles.md
      - metric-learning.md
      - tensorboard.md
      - trackers.md
      - steps.md
      - tuning.md
      - scale-out.md
  - Coming from:
      - BackupAndRestore, Lightning, HF: other-resumes.md
      - tensorflow-addons: addons.md
      - TensorFlow 2's checkpoints: tensorflow-2.md
      - TensorFlow 2's steps: tape-steps.md
  - examples.md
  - faq.md
  - Reference:
      - glossary.md
      - resume-reference.md
      - data-reference.md
      - command-reference.md
      - cloud-reference.md
      - training-reference.md
      - logging-reference.md
      - tuning-reference.md
      - scale-out-reference.md
      - addons-reference.md
      - tensorflow-2-reference.md
      - versions.md
  - API:
      - api/callbacks.md
      - api/checkpoints.md
      - api/data.md
      - api/models.md
      - api/losses.md
      - api/freezing.md
      - api/summary.md
      - api/tuning.md
      - api/distribute.md
      - api/addons.md
  - Internals:
      - format.md
      - performance.md
      - architecture.md
