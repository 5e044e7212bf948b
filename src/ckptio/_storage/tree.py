"""One recursive listing, kept so that it can stand in for a listing of each folder."""

from ckptio._storage.store import FileVersion, Listing, Location

# At about 250 bytes each. Beyond this many, folders are listed one by one.
_MOST_FILES = 1_000_000


def listing_in(folders: dict[str, Listing], path: str) -> Listing:
    """The listing of the folder at `path`. A new one is entered in those of the folders above it."""
    missing, above = [], path
    while above not in folders:
        missing.append(above)
        above = above.rpartition("/")[0]
    for each in reversed(missing):
        parent, _, name = each.rpartition("/")
        folders[each] = Listing()
        folders[parent].folders += [name] if name else []
    return folders[path]


class Tree:
    def __init__(self, root: Location) -> None:
        self._root, self._top = root, root.url.rstrip("/") + "/"
        self._folders: dict[str, Listing] = {"": Listing()}
        self._count = 0

    def add(self, path: str, info: FileVersion) -> None:
        self._count += 1
        if self._count > _MOST_FILES:
            self._folders.clear()
        else:
            folder, _, name = path.rpartition("/")
            listing_in(self._folders, folder).files[name] = info

    def sharing_store(self, location: Location) -> Location:
        """The same place in the store that was listed, which has its connection's settings at hand."""
        is_below = location.url.startswith(self._top) and type(location.store) is type(self._root.store)
        shared = Location(self._root.store, location.path) if is_below else location
        shared.store.tree = self
        return shared

    def lacks(self, file: Location) -> bool:
        listing = self.listing(file.parent)
        return listing is not None and file.name not in listing.files

    def listing(self, folder: Location) -> Listing | None:
        """What is in the folder; None if only the store can tell."""
        url = folder.url.rstrip("/") + "/"
        if not self._folders or not url.startswith(self._top):
            return None
        found = self._folders.get(url[len(self._top) : -1], Listing())
        return Listing(found.files, found.folders)
