"""The folder of graphs and formula operators. docs/store.md gives its format."""

from opserve_service.store.folder import Folder
from opserve_service.store.formulas import Formulas
from opserve_service.store.graphs import Graphs


class Store:
    def __init__(self, path: str) -> None:
        folder = Folder(path)
        self.graphs = Graphs(folder)
        self.formulas = Formulas(folder, self.graphs)
