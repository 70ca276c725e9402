"""What the master knows of one environment, image or cache folder, and of one host's wish for it."""

from __future__ import annotations

from pwflow.remote.provision import FOLDER_KEY


class Item:
    in_cache: bool | None = None
    """None until the cache has been asked."""
    listing = ""
    """Of a cache folder as the cache has it."""
    bundle: str | None = None
    is_busy = is_cache_down = False
    is_due = False
    """A cache folder is to be stored now."""
    packed_at = problem = ""
    packed_size = packed_pieces = 0
    """These four are of a bundle that is arriving."""
    was_packed = cannot_pack = False

    def __init__(self, key: str, name: str) -> None:
        self.key = key
        self.name = name
        self.is_folder = key.startswith(FOLDER_KEY)
        self.wants: list[Want] = []
        self.holders: dict[int, tuple[str, str]] = {}
        """Each host that has it, with its store and the outfit that it was needed for."""
        self.found_by: set[tuple[int, str]] = set()
        """The errands that have found it ready. If one of them wants it again, its files have been removed."""
        self.stores: dict[int, str] = {}
        """Also of holders that have left."""
        self.failures: dict[int, list[str]] = {}
        """By the number of the attempt, so that a retry builds anew."""

    def is_in(self, store: str) -> bool:
        return any(store == theirs for theirs, _ in self.holders.values())


class Want:
    doing = ""
    """What the host was told."""
    began = 0.0
    bundle: str | None = None
    sent = 0

    def __init__(self, errand: tuple[int, str], item: Item, store: str, number: int) -> None:
        self.errand = errand
        self.item = item
        self.store = store
        self.number = number
        self.receipts: list[str] = []
        """Of the pieces on their way. Only a host that reads them can name these, so none piles up here."""
