"""What MkDocs needs beyond mkdocs.yml: links that leave docs/, and an API reference that lacks no public name."""

import importlib
import inspect
import re

import griffe
from mkdocs.plugins import event_priority, get_plugin_logger

AT_THE_ROOT = {"README.md": "index.md", "CHANGELOG.md": "CHANGELOG.md", "CONTRIBUTING.md": "CONTRIBUTING.md"}
"""Files outside docs/, and the pages that include them."""


@event_priority(-50)  # After the includes.
def on_page_markdown(markdown, page, **_):
    """Links are written for a repository browser."""
    to_docs = "../" * page.file.src_uri.count("/")
    for file, including in AT_THE_ROOT.items():
        markdown = re.sub(rf"\]\({re.escape(f'{to_docs}../{file}')}(?=[#)])", f"]({to_docs}{including}", markdown)
    return markdown


def on_page_content(html, page, **_):
    if page.file.src_uri.startswith("api/"):
        package = importlib.import_module(page.markdown.split()[1])
        for name in package.__all__:
            if f'id="{package.__name__}.{name}"' not in html and not inspect.ismodule(getattr(package, name)):
                get_plugin_logger("reference").warning(f"{package.__name__}.{name} is missing")


class ExportsOverModules(griffe.Extension):
    """Where a package exports a function with the name of one of its modules, Griffe would show only the module."""

    def on_package(self, *, pkg, loader, **_):
        loader.resolve_aliases(implicit=True, external=False)
        for package in pkg.modules.values():
            for name in set(package.modules) & set(package.imports) & set(package.exports or ()):
                function = loader.modules_collection[package.imports[name]]
                package.set_member(name, griffe.Alias(name, function, parent=package))
