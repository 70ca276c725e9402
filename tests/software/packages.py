"""Small real packages for pip and conda, so that tests need no index but a folder."""

import hashlib
import io
import json
import tarfile
import zipfile


def write_wheel(folder, name="greeter", version="1.0"):
    """It has a module with a VERSION, and a command of the same name that prints that."""
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": f"VERSION = {version!r}\ndef main():\n    print(VERSION)\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for member, text in files.items():
            wheel.writestr(member, text)
    return path


def write_channel(folder, version="1.2"):
    """Its package `teller` has a command that holds its own prefix, and a script that sets TOLD on activation."""
    placeholder = "/opt/placeholder"
    index = {"name": "teller", "version": version, "build": "0", "build_number": 0, "depends": [], "subdir": "noarch"}
    files = {
        "bin/teller": f"#!/bin/sh\ncat {placeholder}/share/word\n",
        "share/word": "told\n",
        "etc/conda/activate.d/teller.sh": "false\nexport TOLD=on-activation\n",
    }
    paths = [{"_path": path, "path_type": "hardlink", "size_in_bytes": len(text)} for path, text in files.items()]
    paths[0] |= {"prefix_placeholder": placeholder, "file_mode": "text"}
    files["info/files"] = "".join(path + "\n" for path in files)
    files["info/index.json"] = json.dumps(index)
    files["info/paths.json"] = json.dumps({"paths": paths, "paths_version": 1})
    (folder / "noarch").mkdir(parents=True, exist_ok=True)
    with tarfile.open(path := folder / f"noarch/teller-{version}-0.tar.bz2", "w:bz2") as package:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(text), 0o755
            package.addfile(member, io.BytesIO(text.encode()))
    data = path.read_bytes()
    entry = index | {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    listing = folder / "noarch/repodata.json"
    earlier = json.loads(listing.read_text())["packages"] if listing.exists() else {}
    listing.write_text(json.dumps({"info": {}, "packages": earlier | {path.name: entry}}))
    return path
