//! The library's API, as an application uses it.

use std::num::NonZeroUsize;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use futures_util::StreamExt;
use mlxcel::{
    Chat, ErrorKind, Event, FinishReason, GenerateOptions, Loader, Message, Model, Prompt,
};

use crate::support::*;

fn up_to(max_tokens: Option<usize>) -> GenerateOptions {
    let mut options = GenerateOptions::default();
    (options.max_tokens, options.ignore_eos) = (max_tokens, true);
    options
}

fn hello() -> Chat {
    Chat::new([Message::user("hello")])
}

fn one_endless_answer_at_a_time() -> Model {
    Loader::new(checkpoint("mistral"))
        .context_length(NonZeroUsize::MAX)
        .batch_size(NonZeroUsize::MIN)
        .load()
        .unwrap()
}

#[test]
fn clones_answer_from_many_threads() {
    let model = Model::load(checkpoint("llama")).unwrap();
    let answer = |model: &Model, id: u32| {
        model
            .generate(Prompt::Tokens(vec![id; 5]), &up_to(Some(9)))
            .unwrap()
            .finish()
            .unwrap()
            .token_ids
    };
    let alone: Vec<_> = (60..64).map(|id| answer(&model, id)).collect();
    let threads: Vec<_> = (60..64)
        .zip(std::iter::repeat(model))
        .map(|(id, model)| thread::spawn(move || answer(&model, id)))
        .collect();
    assert_eq!(threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>(), alone);
}

#[test]
fn an_endless_answer_ends_when_it_is_cancelled_or_dropped() {
    let model = one_endless_answer_at_a_time();
    let mut answer = model.generate(hello(), &up_to(None)).unwrap();
    let first = answer.next().unwrap().unwrap();
    answer.canceller().cancel();
    let completion = answer.finish().unwrap();
    assert!(
        completion.finish_reason == FinishReason::Cancelled && completion.text.starts_with(&first)
    );

    let mut endless = model.generate(hello(), &up_to(None)).unwrap();
    endless.next().unwrap().unwrap();
    let waiting = model.generate(hello(), &up_to(Some(2))).unwrap();
    let (sender, finished) = mpsc::channel();
    thread::spawn(move || sender.send(waiting.finish().unwrap().token_ids.len()));
    // The other answer holds the only slot, for as long as it is kept.
    assert!(finished.recv_timeout(Duration::from_millis(200)).is_err());
    drop(endless);
    assert_eq!(finished.recv_timeout(Duration::from_secs(60)), Ok(2));
}

#[test]
fn a_refused_request_leaves_the_model_and_its_cache_usable() {
    let model = Model::load(checkpoint("llama")).unwrap();
    let first = model.generate(hello(), &up_to(Some(3))).unwrap().finish().unwrap();
    let refusal = model
        .generate(Prompt::Tokens(vec![60; 2000]), &up_to(None))
        .and_then(|answer| answer.finish());
    assert_eq!(refusal.unwrap_err().kind(), ErrorKind::ContextExceeded);
    let second = model.generate(hello(), &up_to(Some(3))).unwrap().finish().unwrap();
    assert_eq!(
        (second.cached_tokens + 1, second.token_ids),
        (first.prompt_token_ids.len(), first.token_ids)
    );
}

#[tokio::test]
async fn answers_stream_in_async_code_and_end_when_the_stream_is_dropped() {
    fn shareable(_: impl Clone + Send + Sync + 'static) {}
    let model = one_endless_answer_at_a_time();
    shareable(model.clone());
    let mut endless = model.generate(hello(), &up_to(None)).unwrap().into_stream();
    while !matches!(endless.next().await.unwrap().unwrap(), Event::Text(_)) {}
    // With a batch of one, this can start only when the other has stopped.
    let waiting = tokio::spawn(
        model.generate(hello(), &up_to(Some(6))).unwrap().into_stream().collect::<Vec<_>>(),
    );
    drop(endless);
    let events: Vec<Event> = waiting.await.unwrap().into_iter().map(Result::unwrap).collect();
    let text: String = events
        .iter()
        .filter_map(|event| if let Event::Text(text) = event { Some(&text[..]) } else { None })
        .collect();
    let [Event::Accepted, .., Event::Done(done)] = &events[..] else { panic!("{events:?}") };
    assert!(done.text == text && done.token_ids.len() == 6);
}
