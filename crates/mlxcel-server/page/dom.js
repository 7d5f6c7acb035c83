// Small helpers for finding, making and updating elements.

/**
 * @template {Element} T
 * @param {string} id
 * @param {new () => T} type
 */
export function byId(id, type) {
  const found = document.getElementById(id);
  if (!(found instanceof type)) throw new Error(`The page has no element "${id}".`);
  return found;
}

/**
 * Makes an element. A string among its children is always text.
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {Record<string, string>} attributes
 * @param {(Node | string)[]} children
 */
export function make(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/**
 * @param {string} tag
 * @param {Record<string, string>} attributes
 * @param {Node[]} children
 */
export function makeSvg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** @param {string} name */
export function icon(name) {
  return makeSvg("svg", { "aria-hidden": "true" }, makeSvg("use", { href: `#i-${name}` }));
}

/**
 * @param {string} name
 * @param {string} title
 * @param {(button: HTMLButtonElement) => void} [onClick]
 */
export function iconButton(name, title, onClick) {
  const button = make("button", { type: "button", class: "icon", title }, icon(name));
  if (onClick) button.addEventListener("click", () => onClick(button));
  return button;
}

/**
 * The element around an event's target that matches `selector`.
 * @param {Event} event
 * @param {string} selector
 */
export function targetOf(event, selector) {
  const found = event.target instanceof Element ? event.target.closest(selector) : null;
  return found instanceof HTMLElement ? found : null;
}

/**
 * Makes the children of `parent`, past the first `kept`, look like `wanted`. Nodes stay where they
 * can, so that focus, a selection and a click that is under way outlast an update.
 * @param {Node} parent
 * @param {Node[]} wanted
 */
export function patch(parent, wanted, kept = 0) {
  let present = parent.childNodes[kept] ?? null;
  for (const node of wanted) {
    const next = present?.nextSibling ?? null;
    if (present) patchNode(present, node);
    else parent.appendChild(node);
    present = next;
  }
  while (present) {
    const next = present.nextSibling;
    present.remove();
    present = next;
  }
}

/**
 * @param {ChildNode} present
 * @param {Node} wanted
 */
function patchNode(present, wanted) {
  if (present.isEqualNode(wanted)) return;
  if (present instanceof Text && wanted instanceof Text) {
    if (wanted.data.startsWith(present.data)) present.appendData(wanted.data.slice(present.length));
    else present.data = wanted.data;
  } else if (
    present instanceof Element &&
    wanted instanceof Element &&
    present.tagName === wanted.tagName
  ) {
    for (const name of present.getAttributeNames()) {
      if (!wanted.hasAttribute(name)) present.removeAttribute(name);
    }
    for (const { name, value } of wanted.attributes) {
      if (present.getAttribute(name) !== value) present.setAttribute(name, value);
    }
    patch(present, [...wanted.childNodes]);
  } else {
    present.replaceWith(wanted);
  }
}

/**
 * Shows a dialog, and tells whether it was closed by its main button.
 * @param {HTMLDialogElement} dialog
 * @returns {Promise<boolean>}
 */
export function ask(dialog) {
  const cancel = dialog.querySelector("[data-cancel]");
  if (cancel instanceof HTMLElement) cancel.onclick = () => dialog.close();
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === "yes");
  });
}

/**
 * Whether a key press means "send". A phone's Enter makes a new line, and an input method's
 * confirms a word, which Safari reports only through the old code 229.
 * @param {KeyboardEvent} event
 */
export function isSendKey(event) {
  if (event.key !== "Enter" || event.shiftKey) return false;
  if (event.isComposing || event.keyCode === 229) return false;
  return event.ctrlKey || event.metaKey || !matchMedia("(pointer: coarse)").matches;
}

/** @param {HTMLTextAreaElement} field */
export function fitHeight(field) {
  field.style.height = "auto";
  if (field.value) field.style.height = `${field.scrollHeight}px`;
}
