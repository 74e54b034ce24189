"""A user's storage, which keeps each checkpoint as a folder."""

STORAGE = """
    import os, shutil, torch
    from runner.checkpoint import DamagedError

    class Folders:
        def __init__(self, name):
            self.name = name

        def write(self, path, payload):
            draft = path.with_name(f".{path.name}.partial")
            draft.mkdir()
            torch.save(payload, draft / self.name)
            shutil.rmtree(path, ignore_errors=True)
            os.rename(draft, path)

        def read(self, path):
            try:
                return torch.load(path / self.name)
            except Exception as error:
                raise DamagedError(f"{path} is damaged") from error

        check, delete = read, staticmethod(shutil.rmtree)
"""
