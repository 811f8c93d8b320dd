site_name: fulmen
site_dir: out/site
strict: true
validation:
  omitted_files: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions: [admonition, pymdownx.highlight, pymdownx.superfences, tables]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            force_inspection: true # some docstrings are filled in at import
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
            members: false

nav:
  - index.md
  - Guides:
      - operators.md
      - training.md
      - convert.md
      - transformers.md
      - serving.md
      - distributed.md
      - megatron.md
      - contributing.md
  - Reference:
      - reference/operators.md
      - reference/nn.md
      - reference/hf.md
      - reference/distributed.md
      - families.md
      - saving.md
      - backends.md
  - Background:
      - performance.md
      - architecture.md
