use super::*;

/// The HTML without its tags.
fn shown(html: &str) -> String {
    let pieces = html.split('<').map(|piece| piece.split_once('>').map_or(piece, |(_, text)| text));
    pieces.collect::<String>().replace("&lt;", "<").replace("&gt;", ">").trim().into()
}

#[test]
fn raw_html_is_shown_as_text() {
    for raw in [
        "<script>alert(1)</script>",
        "Use Vec<String> or <img src=x onerror=alert(1)>",
        "<!-- a note -->",
        r#"<link rel="prefetch" href="http://localhost/x">"#,
    ] {
        assert_eq!(shown(&to_html(raw)), raw);
    }
}

#[test]
fn an_image_becomes_a_link_and_only_links_to_the_web_are_kept() {
    let html = to_html("![a cat](http://localhost/cat.png)");
    assert!(html.contains(r#"<a href="http://localhost/cat.png""#), "{html}");
    assert!(html.contains("noreferrer") && !html.contains("<img"), "{html}");
    assert_eq!(shown(&html), "Image: a cat");
    for address in ["javascript:alert(1)", "data:text/html,x", "/v1/models", "//localhost/x"] {
        let html = to_html(&format!("[here]({address})"));
        assert!(!html.contains("href") && shown(&html) == "here", "{html}");
    }
}

#[test]
fn a_bare_address_becomes_a_link() {
    let html =
        to_html("See http://localhost/a_b_c. Not `http://localhost/x` or [http://a.test](#).");
    assert!(html.contains(r#"<a href="http://localhost/a_b_c""#), "{html}");
    assert_eq!(html.matches("href").count(), 1, "{html}");
}

#[test]
fn the_sanitizer_holds_without_the_renderer() {
    let html = r#"<img src=x><p onclick=x id=y>a</p><math><mi style="background:url(x)" href=x>b"#;
    let cleaned = sanitize::clean(html).replace(r#" style="""#, "");
    assert_eq!(cleaned, "<p>a</p><math><mi>b</mi></math>");
}

#[test]
fn formulas_become_mathml_in_each_notation() {
    let inline = "<p><math><msup><mi>x</mi><mn>2</mn></msup></math></p>\n";
    assert_eq!(to_html("$x^2$"), inline);
    assert_eq!(to_html(r"\( x^2 \)"), inline);
    for block in ["$$a\n=\nb$$", "\\[\na\n=\nb\n\\]", "> $$\n> a = b\n> $$", "- \\[a=b\\]"] {
        let html = to_html(block);
        assert!(html.contains(r#"<math display="block">"#) && shown(&html) == "a=b", "{html}");
    }
    for latex in [r"\boxed{42}", r"\mbox{42}", r"\substack{4\\2}", r"\begin{split}4&2\end{split}"] {
        assert_eq!(shown(&to_html(&format!("$${latex}$$"))), "42");
    }
    assert!(to_html("It is $5, and $x$ is not.").contains("$5, and <math>"));
}

#[test]
fn what_only_looks_like_a_formula_stays_text() {
    for text in ["$5 and $10", "$5-$10-$20", "5$ or 10$", "$HOME/$USER", r"$\nosuchcommand$"] {
        assert_eq!(to_html(text), format!("<p>{text}</p>\n"));
    }
    assert_eq!(to_html("**$5**/**$10**"), "<p><strong>$5</strong>/<strong>$10</strong></p>\n");
    assert_eq!(shown(&to_html(r"see \[1\] and `\(x\)`")), r"see [1] and \(x\)");
    assert_eq!(shown(&to_html("```\n\\[ x \\] $a$1\n```")), r"\[ x \] $a$1");
}

#[test]
fn code_gets_colours_and_keeps_its_text() {
    let source = "const a: number = 1; // <b>\n\n\tlet s = \"x\";";
    let html = to_html(&format!("```typescript\n{source}\n```"));
    assert!(html.contains(r#"<span class="keyword">const</span>"#), "{html}");
    assert!(html.contains(r#"<span class="comment">// &lt;b&gt;"#), "{html}");
    assert_eq!(shown(&html), source);
    assert_eq!(shown(&to_html(&format!("```\"onclick=\"x\n{source}"))), source);
}

#[test]
fn code_without_a_fence_keeps_its_lines_and_indents() {
    let expected = r#"<p>def f():<br><span class="raw">    </span>pass<br>"#;
    assert_eq!(to_html("def f():\n    pass\nf()"), format!("{expected}\nf()</p>\n"));
    assert!(!to_html("- one\n  more").contains("raw"));
}

#[test]
fn deep_nesting_keeps_its_text() {
    let nested = |opening: &str, closing: &str, depth: usize| {
        [&opening.repeat(depth), "x", &closing.repeat(depth)].concat()
    };
    let render = move || {
        for text in
            [nested("> ", "", 100_000), nested("- ", "", 5000), nested("*a **", "** b*", 9000)]
        {
            let html = to_html(&text);
            assert!(html.contains('x') && html.matches('<').count() < 200);
            assert!(render_partial(&text).rest.len() <= text.len());
        }
        for (opening, closing) in [("{", "}"), (r"\sqrt ", ""), ("a^{", "}"), (r"\boxed{", "}")] {
            for depth in [4000 / (opening.len() + closing.len()), 100_000] {
                assert!(to_html(&format!("$${}$$", nested(opening, closing, depth))).contains('x'));
            }
        }
    };
    std::thread::Builder::new().stack_size(STACK_BYTES).spawn(render).unwrap().join().unwrap();
}

/// Sends a text as the page does. Returns the HTML of all pieces, and the longest request.
fn stream(text: &str, step: usize) -> (Vec<String>, usize) {
    let (mut pieces, mut longest, mut last) = (Vec::new(), 0, Rendered::default());
    for more in text.chars().collect::<Vec<_>>().chunks(step) {
        let request = last.rest + &String::from_iter(more);
        longest = longest.max(request.len());
        last = render_partial(&request);
        pieces.push(last.settled.clone());
    }
    pieces.push(last.open);
    (pieces, longest)
}

#[test]
fn a_stream_settles_into_the_html_of_the_whole() {
    let text = "# Títle\n\nSome *text*\nmore\n\n1. one\n\n2. two\n\n   inside\n\n10. ten\n\n\
        ```rust\nfn a() {}\n\nfn b() {}\n```\n\nAbove\n\n| a | b |\n|---|--:|\n| 1 | 2 |\n\n\
        $$\na\n- b\n+ c\n$$\n\n---\n\n> quoted\n\n    indented\n\n    code\n\nThe end.";
    for step in [1, 2, 7] {
        let (pieces, longest) = stream(text, step);
        assert_eq!(pieces.concat().replace('\n', ""), to_html(text).replace('\n', ""));
        assert!(longest < 80, "{longest}");
    }
}

#[test]
fn one_huge_block_is_sent_in_bounded_pieces() {
    for (head, line) in [
        ("````text\n", "``` line #\n"),
        ("  ```\n", "    line #\n"),
        ("", "- item #\n  - inner\n"),
        ("", "1. item #\n\n"),
        ("| Head |\n|---|\n", "| row # |\n"),
        ("", "word # and "),
        ("", "漢字#"),
    ] {
        let lines = (0..3000).map(|number| line.replace('#', &number.to_string()));
        let text = head.to_owned() + &lines.collect::<String>();
        let (pieces, longest) = stream(&text, 301);
        assert!(longest < 10_000, "{line:?} needs {longest} bytes");
        let words = |html: &str| shown(html).replace("Head", "").replace([' ', '\n'], "");
        assert!(words(&pieces.concat()) == words(&to_html(&text)), "{line:?}");
    }
}
