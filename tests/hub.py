"""A stand-in for the Hugging Face Hub on loopback, which keeps what is committed to it."""

import base64
import json

from infra.rehearsal.server import ApiError, Response, Server

TOKEN = "a-token-for-tests"
COMMIT = "0" * 40


class Hub(Server):
    def __init__(self):
        repository = r"/api/models/(\w+/[\w-]+)"
        super().__init__(
            [
                ("POST", "/api/repos/create", self._create),
                ("POST", "/api/validate-yaml", lambda request: {}),
                ("GET", f"{repository}/tree/main", self._list),
                ("POST", f"{repository}/preupload/main", self._ask_how),
                ("POST", r"/\w+/[\w-]+\.git/info/lfs/objects/batch", self._offer_places),
                ("PUT", r"/large/(\w+)", self._keep_large),
                ("POST", f"{repository}/commit/main", self._commit),
            ]
        )
        self.repositories, self.settings, self._large = {}, {}, {}

    def environment(self, home):
        own = {"HF_ENDPOINT": self.url, "HF_HOME": home, "HF_TOKEN": TOKEN}
        return own | {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def _create(self, request):
        if request.headers["Authorization"] != f"Bearer {TOKEN}":
            raise ApiError(401, "Invalid credentials.")
        name = "{organization}/{name}".format(**request.json())
        self.repositories.setdefault(name, {})
        self.settings.setdefault(name, request.json())
        return {"url": f"{self.url}/{name}"}

    def _list(self, request, name):
        files = self.repositories[name].items()
        return [{"type": "file", "path": path, "size": len(c), "oid": COMMIT} for path, c in files]

    def _ask_how(self, request, name):
        paths = [file["path"] for file in request.json()["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        return {
            "files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]
        }

    def _offer_places(self, request):
        return {
            "objects": [
                item | {"actions": {"upload": {"href": f"{self.url}/large/{item['oid']}"}}}
                for item in request.json()["objects"]
            ]
        }

    def _keep_large(self, request, oid):
        self._large[oid] = request.body
        return Response()

    def _commit(self, request, name):
        files = self.repositories[name]
        for line in map(json.loads, request.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self._large[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        return {"commitUrl": f"{self.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT}
