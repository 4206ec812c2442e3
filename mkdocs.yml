site_name: remoteobj
site_dir: build/docs
strict: true
use_directory_urls: false # So that the pages work as plain files.
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions: [tables, pymdownx.superfences]
nav:
  - index.md
  - Jobs: [objects.md, text-games.md, performance.md, agents.md]
  - Topics:
      - proxies.md
      - workers.md
      - other-pythons.md
      - batches.md
      - episodes.md
      - env-apis.md
      - snapshots.md
      - errors.md
      - debugging.md
      - migration.md
      - platforms.md
      - ray.md
      - examples.md
  - reference.md
  - architecture.md
  - ctrl-c.md
