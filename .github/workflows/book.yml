# Publishes the book and the slides to GitHub Pages. docs/book.md says how to switch it on.
name: book
on:
  workflow_dispatch:
  push:
    branches: [main]
permissions:
  contents: read
concurrency: pages
jobs:
  build:
    if: github.event_name == 'workflow_dispatch' || vars.PUBLISH_BOOK == 'true'
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make run
      - uses: actions/upload-pages-artifact@v5
        with:
          path: build

  publish:
    needs: build
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v5
