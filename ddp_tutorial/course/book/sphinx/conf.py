"""Sphinx's settings. Nothing here may make a page load anything from the network."""

project = html_title = "ddp-tutorial"
extensions = ["myst_nb", "sphinx_copybutton"]
exclude_patterns = ["files"]
# A learner's own notebook need not number its headings in order, or hold only valid Python.
suppress_warnings = ["myst.header", "misc.highlighting_failure"]
smartquotes = False  # It would turn --flag into a dash.
highlight_language = "text"

myst_enable_extensions = ["attrs_block", "colon_fence", "strikethrough"]
myst_heading_anchors = 4

nb_execution_mode = "off"
nb_merge_streams = True
nb_render_markdown_format = "myst"  # The default has no tables.
nb_ipywidgets_js: dict[str, dict] = {}
nb_mime_priority_overrides = [
    ("html", "text/markdown", 25),  # Before HTML, so that the theme colours a diff.
    ("html", "text/latex", None),
    ("html", "application/vnd.jupyter.widget-view+json", None),
]

html_theme = "sphinx_book_theme"
templates_path = ["templates"]
html_static_path = ["static"]
html_css_files = ["book.css"]
html_js_files = ["book.js", "search.js"]
html_copy_source = html_use_index = html_show_copyright = False
html_context = {"default_mode": "auto"}
html_theme_options = {
    "home_page_in_toc": True,
    "navbar_persistent": [],  # Otherwise the theme adds a bar with a second search box.
    "use_download_button": False,
    "use_fullscreen_button": False,
    "show_toc_level": 2,
    "footer_content_items": ["extra-footer.html"],
    "extra_footer": "MIT licence. The sample images are from Zalando Research's Fashion-MNIST.",
}
