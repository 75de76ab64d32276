site_name: ndlayout
site_description: A NumPy-compatible array whose memory layout is a value
site_dir: build/site
use_directory_urls: false  # so that the pages also open from disk
exclude_docs: /tools/
watch: [README.md, examples, src]
hooks: [docs/tools/repository_pages.py]

# `--strict` makes an error of each warning.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the default fonts come from another host
  features: [navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/tools/public_api.py]
            docstring_style: null
            filters: ["!^__init__$"]
            group_by_category: false
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_toc_entry: false
            show_source: false

nav:
  - Start:
      - Home: index.md
      - tutorial.md
      - examples.md
  - Layouts and arrays:
      - formats.md
      - vendors.md
      - pictures.md
      - arrays.md
      - views.md
  - Dumps and files:
      - debugging.md
      - bring-up.md
      - files.md
      - cli.md
  - Frames:
      - models.md
      - images.md
      - frames.md
      - resizing.md
  - Weights:
      - quantization.md
      - weights.md
      - products.md
      - checkpoints.md
      - budgets.md
      - pytorch.md
  - Computing:
      - computing.md
      - fuse.md
      - indexing.md
      - numpy.md
      - gpu.md
      - gpu-speed.md
  - Other libraries:
      - interop.md
      - dask.md
      - onednn.md
      - ffi.md
      - nd4j.md
  - Deploying:
      - export.md
      - platforms.md
      - settings.md
      - safety.md
  - API reference:
      - Overview: api/index.md
      - api/array.md
      - api/layout.md
      - api/creating.md
      - api/computing.md
      - api/arranging.md
      - api/dumps.md
      - api/image.md
      - api/weights.md
      - api/engine.md
      - api/bridges.md
      - api/numpy.md
  - Internals:
      - performance.md
      - measurements.md
      - architecture.md
