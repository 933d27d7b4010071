site_name: Headrace
site_dir: build/site
strict: true
# The pages also open straight from the folder. Only the search needs a server: `mkdocs serve`.
use_directory_urls: false

theme:
  name: material
  font: false # Web fonts would be loaded from a network.
  features: [navigation.sections, navigation.footer, toc.follow, content.code.copy]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra:
  generator: false

nav:
  - Home: index.md
  - Install: install.md
  - Tutorial: tutorial.md
  - Ranking:
      [prepare.md, features.md, training.md, models.md, runs.md, evaluating.md, warm-start.md, own-models.md]
  - Retrieval: [retrieval.md, recommending.md]
  - Serving: [serving.md, exports.md, server.md, predictor.md]
  - Data: [reading.md, text-files.md, shaping.md]
  - Tables and frameworks: [tables.md, pytorch.md, keras.md, migrating.md]
  - Scaling: [workers.md, gpu.md, performance.md]
  - Reference: [reference/commands.md, reference/yaml.md, reference/python.md, formats.md]
  - Development: [architecture.md, contributing.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

hooks: [tools/reference_hook.py]
watch: [python]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            # The source is parsed and never imported, so TensorFlow is not needed.
            allow_inspection: false
            extensions: [tools/reference_python.py]
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            group_by_category: false
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_members_full_path: true
            show_bases: false
            show_labels: false
            show_source: false
