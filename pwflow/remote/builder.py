"""The process that does one errand for a worker: `provide` an outfit, `pack` a bundle, or `clean` the store.

It ends by saying `done` or `failed`. `master/software/supplier.py` has the other side of its talk.
"""

from __future__ import annotations

import json
import os

from pwflow.remote import bundle
from pwflow.remote.environments import remove_credentials
from pwflow.remote.errand import Errand
from pwflow.remote.provision import FOLDER_KEY, Provision, cache_folder
from pwflow.remote.software_store import Store, is_whole, paths_in


def main() -> None:
    errand = Errand()
    request = errand.request
    try:
        store = Store(request.get("outfit", request)["store"], request["mark"].partition(".")[0])
        if request["do"] == "provide":
            errand.say("done", json.dumps(Provision(errand, store).provide()))
        elif request["do"] == "pack":
            errand.say("done", _pack(errand, store))
        else:
            for found in store.clean(request["keep"], request["dry"]):
                errand.say("unused", json.dumps(found), store=store.identity())
            errand.say("done")
    except ConnectionError:
        pass  # the worker has gone
    except (OSError, ValueError) as error:
        errand.say("failed", str(error))


def _pack(errand: Errand, store: Store) -> str:
    key = errand.request["key"]
    if key.startswith(FOLDER_KEY):
        folder = os.path.realpath(cache_folder(errand.request["path"]))
        logins = bundle.logins_in(folder)
        listing = bundle.listing(folder, logins)
        if listing in ("", errand.request["unless"]):
            return "unchanged"
        errand.upload(bundle.pieces_of(folder, {"key": key, "prefix": folder, "listing": listing}, logins))
        return ""
    prefix = store.find(key)
    if prefix:
        remove_credentials(prefix, paths_in(prefix))
        errand.upload(bundle.pieces_of(prefix, {"key": key, "prefix": prefix, "listing": ""}))
    if not (prefix and is_whole(prefix)):
        raise OSError("files of it have been removed")
    return ""
