# `./dev docs` builds the site. Paths are from the repository's root: see tools/docs/pages.py.
site_name: gemmc
site_dir: build/site
use_directory_urls: false
strict: true
hooks: [tools/docs/pages.py]
watch: [README.md, CONTRIBUTING.md, examples, python/gemmc]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that GitHub makes
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false
            extensions: [dataclasses, tools/docs/public_names.py]
            filters: ["!^_", "^__call__$"]
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_root_toc_entry: false
            show_source: false
            docstring_section_style: list

nav:
  - README.md
  - Learn:
      - docs/guide.md
      - A GEMM with an epilogue: examples/bias_gelu.py
      - 4-bit weights: examples/four_bit.py
      - Attention: examples/attention.py
      - A whole MLP: examples/mlp_block.py
      - docs/through-the-passes.md
      - docs/from-triton.md
      - examples/README.md
  - Write kernels:
      - docs/dsl.md
      - docs/operands.md
      - docs/chains.md
      - docs/diagnostics.md
      - docs/emulator.md
      - docs/tuning.md
  - Use the library:
      - docs/ops.md
      - docs/weights.md
      - docs/moe.md
      - docs/indexer.md
      - docs/pytorch.md
      - docs/dlpack.md
      - docs/checkpoints.md
      - docs/vllm.md
      - docs/sglang.md
      - docs/deep-gemm.md
  - Speed:
      - docs/performance.md
  - Ship:
      - docs/export.md
      - docs/runtime.md
      - docs/launch-plan.md
  - The compiler:
      - docs/architecture.md
      - docs/cost-model.md
      - docs/transfers.md
      - docs/gemm-opt.md
      - docs/lint.md
  - Contribute:
      - CONTRIBUTING.md
      - docs/python-package.md
      - docs/testing.md
  - Reference:
      - docs/glossary.md
      - docs/api/gemmc.md
      - docs/api/ops.md
      - docs/api/modules.md
      - docs/dialects/tile.md
      - docs/dialects/pipe.md
      - docs/dialects/thread.md
