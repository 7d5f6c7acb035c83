//! Which models are unloaded to make room for another.

use tokio::time::Instant;

/// A model that holds memory.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub id: u64,
    pub is_busy: bool,
    pub is_draining: bool,
    pub last_used: Instant,
}

/// The ids to drop so that what stays `leaves_room`: idle models before busy ones, the least
/// recently used first, and no more than necessary.
pub(super) fn choose_victims(
    mut candidates: Vec<Candidate>,
    leaves_room: impl Fn(&[u64]) -> bool,
) -> Vec<u64> {
    // A model that is already draining is chosen again. Otherwise two busy models would take turns
    // draining, and neither would ever be unloaded.
    candidates.sort_by_key(|model| (model.is_busy, !model.is_draining, model.last_used));
    let mut kept = Vec::new();
    let mut victims = Vec::new();
    for model in candidates.iter().rev() {
        kept.push(model.id);
        if !leaves_room(&kept) {
            victims.extend(kept.pop());
        }
    }
    victims
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Models whose ids are their sizes, the least recently used first.
    fn victims(models: &[(u64, &str)], room: u64) -> Vec<u64> {
        let start = Instant::now();
        let candidate = |(&(id, state), age): (&(u64, &str), u64)| Candidate {
            id,
            is_busy: state != "idle",
            is_draining: state == "draining",
            last_used: start + Duration::from_secs(age),
        };
        let candidates = models.iter().zip(0..).map(candidate).collect();
        choose_victims(candidates, |kept| kept.iter().sum::<u64>() <= room)
    }

    #[test]
    fn the_oldest_idle_models_go_and_no_more_than_must() {
        let idle = [(10, "idle"), (11, "idle"), (12, "idle")];
        assert_eq!(victims(&idle, 33), [0; 0]);
        assert_eq!(victims(&idle, 32), [10]);
        assert_eq!(victims(&idle, 12), [11, 10]);
        assert_eq!(victims(&[(1, "idle"), (50, "idle")], 10), [50]);
    }

    #[test]
    fn a_busy_model_goes_last_and_a_draining_one_stays_the_choice() {
        assert_eq!(victims(&[(10, "busy"), (11, "idle")], 15), [11]);
        assert_eq!(victims(&[(10, "busy"), (11, "busy")], 15), [10]);
        assert_eq!(victims(&[(10, "busy"), (11, "draining")], 15), [11]);
        assert_eq!(victims(&[(10, "draining"), (11, "idle")], 15), [11]);
    }
}
