site_name: mtd-tf
site_description: Audit, harden and serve classifiers that face an attacker
site_dir: build/site
strict: true
use_directory_urls: false # So the pages also open as files.
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # Web fonts would need the network.
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [tables.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # GitHub's anchors, so that a link works both there and here.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

hooks: [docs/hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # Reads the source, and so imports no TensorFlow.
            extensions: [docs/hooks.py:Examples]
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, returns_multiple_items: false, returns_named_value: false}
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - concepts.md
      - choosing.md
  - Audit my model:
      - own-models.md
      - audit.md
  - Harden it:
      - training.md
      - keras.md
      - proofs.md
      - poisoning.md
  - Build a detector:
      - detector.md
      - decisions.md
  - Deploy and watch:
      - deployment.md
      - callers.md
  - Kinds of data:
      - images.md
      - photographs.md
      - physical.md
      - signals.md
      - tables.md
      - text.md
  - Results:
      - results.md
      - hybridmtd.md
      - xor.md
  - Reference:
      - settings.md
      - python.md
      - reference.md
      - report-fields.md
      - files.md
      - contributing.md
