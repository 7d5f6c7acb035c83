//! From the name that a layer asks for to the name in the checkpoint.

use std::fmt::Display;
use std::rc::Rc;

#[derive(Clone, Default)]
pub(super) struct Scope {
    /// The module that names are relative to.
    path: String,
    /// Pairs of a module's usual name and its name in this checkpoint.
    renames: Rc<[(&'static str, String)]>,
}

impl Scope {
    pub fn path(&self) -> &str {
        &self.path
    }

    pub fn at(&self, name: impl Display) -> Self {
        Self { path: self.full_name(&name.to_string()), renames: self.renames.clone() }
    }

    /// Earlier renames still hold, and apply to what the new ones give. So a family can rename its
    /// modules behind a wrapper that has moved them all.
    pub fn renamed(&self, renames: &[(&'static str, &str)]) -> Self {
        let new = renames.iter().map(|&(usual, stored)| (usual, self.stored_name(stored)));
        Self { path: self.path.clone(), renames: new.chain(self.renames.iter().cloned()).collect() }
    }

    pub fn full_name(&self, name: &str) -> String {
        let name = self.stored_name(name);
        if self.path.is_empty() { name } else { format!("{}.{name}", self.path) }
    }

    fn stored_name(&self, name: &str) -> String {
        for (usual, stored) in self.renames.iter() {
            if let Some(rest) = name.strip_prefix(usual)
                && (rest.is_empty() || rest.starts_with('.'))
            {
                return format!("{stored}{rest}");
            }
        }
        name.to_owned()
    }
}
