site_name: gpufeed
theme:
  name: readthedocs
  navigation_depth: 2
extra_css: [docs/site.css]
hooks: [docs/generate.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, examples]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
# Paths start from the repository's root: see the hook.
nav:
  - Start: README.md
  - docs/recipes.md
  - Guides:
      - docs/guides/existing-script.md
      - docs/guides/timm.md
      - docs/guides/hugging-face.md
      - docs/guides/segmentation-detection.md
      - docs/guides/tables.md
      - docs/guides/weather.md
      - docs/guides/video.md
      - docs/guides/sound.md
      - docs/guides/large-data.md
  - Reference:
      - docs/loader.md
      - docs/caching.md
      - docs/swapping.md
      - docs/pipelines.md
      - docs/sources.md
      - docs/tables.md
      - docs/arrays.md
      - docs/video.md
      - docs/sound.md
      - docs/storage.md
      - docs/transforms.md
      - docs/steps.md
      - docs/translations.md
      - docs/backends.md
      - docs/distributed.md
      - docs/commands.md
      - docs/troubleshooting.md
  - The project:
      - docs/performance.md
      - docs/architecture.md
      - CHANGELOG.md
      - CONTRIBUTING.md
