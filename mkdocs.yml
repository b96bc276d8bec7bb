site_name: actorlearner
site_description: Fast reinforcement learning in PyTorch, for your own simulator
use_directory_urls: false  # so that the built pages also open as files
strict: true
exclude_docs: |
  *.py
  __pycache__/
watch: [actorlearner, examples, CHANGELOG.md, CONTRIBUTING.md]
hooks: [docs/site_hooks.py]
extra_css: [site.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the site fetches nothing from other hosts
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search:
      separator: '[\s\-_,:=/.()\[\]"`]+'  # so that envs_per_actor finds --envs-per-actor
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            line_length: 110
            members: false
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

# docs/index.md lists the same pages in the same order, which a test checks.
nav:
  - Home: index.md
  - Start:
      - Tutorial: tutorial.md
      - Move from another library: migrating.md
  - Bring your simulator:
      - Your own environment: own-environment.md
      - Observations and actions: spaces.md
      - Several agents: several-agents.md
  - Train:
      - Choose an algorithm: algorithms.md
      - Run, resume and steer: runs.md
      - Start from a rule, logs or a policy: teachers.md
  - Judge and deploy:
      - Evaluate a policy: evaluation.md
      - Compare and search: studies.md
      - Deploy a policy: deploy.md
  - Go faster and bigger:
      - Make a run faster: performance.md
      - Train on a GPU: gpu.md
      - Scale to several machines: scaling.md
  - Extend:
      - Your own network: own-network.md
      - Your own algorithm: own-algorithm.md
      - Architecture: architecture.md
  - Reference:
      - Python: python.md
      - Options: options.md
      - What works with what: compatibility.md
      - Benchmarks: benchmarks.md
      - Changelog: repository/CHANGELOG.md

not_in_nav: |
  /repository/
