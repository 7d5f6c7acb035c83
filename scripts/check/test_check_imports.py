"""Run scripts/check_imports.py on tiny crates, with and without circles."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

CHECK = Path(__file__).resolve().parents[1] / "check_imports.py"
# Two folders of two files each. `cache` imports `layers`, and nothing imports `cache`.
ONE_WAY = {
    "lib.rs": "mod cache; mod layers; pub use cache::Cache;",
    "cache/mod.rs": "mod slab; mod store; pub use store::Cache;",
    "cache/slab.rs": "use crate::layers::Norm; struct Slab(Norm);",
    "cache/store.rs": "pub struct Cache;",
    "layers/mod.rs": "mod attention; mod norm; pub use attention::*; pub use norm::*;",
    "layers/attention.rs": "pub struct Attention;",
    "layers/norm.rs": "pub struct Norm;",
}


def complaints(changes: dict[str, str]) -> list[str]:
    """The lines under the check's heading, for ONE_WAY with these files replaced or added."""
    with tempfile.TemporaryDirectory() as folder:
        crate = Path(folder, "tiny")
        for name, code in (ONE_WAY | changes).items():
            file = crate / "src" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(code)
        done = subprocess.run([sys.executable, CHECK, crate], capture_output=True, text=True)
    assert bool(done.returncode) == bool(done.stderr), done
    return done.stderr.splitlines()[1:]


class Circles(unittest.TestCase):
    def test_imports_in_one_direction_pass(self) -> None:
        self.assertEqual(complaints({}), [])

    def test_folders_form_a_circle_though_no_files_do(self) -> None:
        self.assertEqual(
            complaints({"layers/attention.rs": "use crate::Cache; pub struct Attention(Cache);"}),
            [
                "tiny: cache -> layers -> cache",
                "    cache/slab.rs imports layers/norm.rs",
                "    layers/attention.rs imports cache/store.rs",
            ],
        )

    def test_a_file_beside_folders_is_a_node(self) -> None:
        changes = {
            "lib.rs": "mod cache; mod layers; mod model;",
            "model.rs": "pub fn run(cache: crate::cache::Cache) {}",
            "layers/attention.rs": "fn attend() { crate::model::run() }",
        }
        self.assertIn("tiny: cache -> layers -> model -> cache", complaints(changes))

    def test_inner_folders_are_checked(self) -> None:
        changes = {
            "cache/slab.rs": "mod pass; mod slots; pub use slots::Slots;",
            "cache/slab/pass.rs": "use super::super::Cache; struct Pass(Cache);",
            "cache/slab/slots.rs": "pub struct Slots;",
            "cache/store.rs": "use super::slab::{self}; pub struct Cache(slab::Slots);",
        }
        self.assertIn("tiny: cache::slab -> cache::store -> cache::slab", complaints(changes))

    def test_a_module_and_its_child_form_a_circle(self) -> None:
        changes = {
            "cache/mod.rs": "mod slab; mod store; pub struct Cache(store::Store);",
            "cache/store.rs": "pub struct Store(Box<super::Cache>);",
        }
        self.assertIn("tiny: cache::self -> cache::store -> cache::self", complaints(changes))

    def test_tests_and_comments_do_not_count(self) -> None:
        code = "/// See crate::Cache.\npub struct Attention; #[cfg(test)] mod tests { use crate::Cache; }"
        self.assertEqual(complaints({"layers/attention.rs": code}), [])


if __name__ == "__main__":
    unittest.main()
