site_name: flatshot
site_description: Few-shot meta-learning on PyTorch

theme:
  name: material
  font: false  # The site then loads nothing from elsewhere.
  features: [content.code.copy, navigation.sections, search.highlight]

nav:
  - Home: index.md
  - tour.md
  - Guides:
      - guides/images.md
      - guides/text.md
      - guides/tables.md
      - porting.md
  - Using it:
      - command-line.md
      - configuration.md
      - python.md
      - methods.md
      - data.md
      - tables.md
      - backbones.md
      - predictor.md
      - graphs.md
      - runs.md
      - gpu.md
      - optimisers.md
  - Research:
      - new-method.md
      - comparing.md
      - analysis.md
      - record.md
      - reproducing.md
      - results.md
      - speed.md
  - API reference:
      - flatshot: api/flatshot.md
      - flatshot.methods: api/methods.md
      - flatshot.datasets: api/datasets.md
      - flatshot.models: api/models.md
      - flatshot.backbones: api/backbones.md
      - flatshot.analysis: api/analysis.md
      - flatshot.optim: api/optim.md
  - Project:
      - Changelog: CHANGELOG.md
      - architecture.md
      - Contributing: CONTRIBUTING.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

hooks: [scripts/site_hooks.py]
watch: [src, README.md, CHANGELOG.md, CONTRIBUTING.md]

plugins:
  - search
  - include-markdown
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            extensions: ["scripts/site_hooks.py:ExportsOverModules"]
            filters: ["!^_"]
            heading_level: 1
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
