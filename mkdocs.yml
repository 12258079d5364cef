site_name: meshstore
site_description: A distributed tensor store for PyTorch
site_dir: build/site
exclude_docs: fence_examples.py
use_directory_urls: false  # so that build/site/index.html works without a server

nav:
  - Guides:
      - index.md
      - weight-sync.md
      - vllm.md
      - trl.md
      - checkpoints.md
      - trainer.md
      - lightning.md
      - hugging-face.md
      - deployment.md
      - security.md
  - Reference:
      - api.md
      - command-line.md
      - state-dicts.md
      - promises.md
      - faults.md
      - limits.md
      - checkpoint-format.md
      - performance.md
      - from-torchstore.md
      - architecture.md
      - contributing.md

theme:
  name: material
  font: false  # web fonts would be fetched from Google by each reader
  features: [content.code.copy, navigation.sections, navigation.footer]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [store]
          options:
            docstring_style: google
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            extensions: [docs/fence_examples.py]
            preload_modules: [meshstore_core]  # which defines the errors and some of the results
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: true
            merge_init_into_class: true
            members_order: source
            separate_signature: true
            filters: ["!^_"]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
