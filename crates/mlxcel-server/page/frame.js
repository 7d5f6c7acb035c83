// What surrounds the views: the theme, and a sidebar that is a drawer on a narrow screen.

import { byId, targetOf } from "./dom.js";
import { announce } from "./notices.js";
import { inBrowser } from "./preferences.js";

const THEMES = ["system", "light", "dark"];

const root = document.documentElement;
const narrow = matchMedia("(max-width: 760px)");
const toggle = byId("toggle-sidebar", HTMLButtonElement);
const themeButton = byId("theme", HTMLButtonElement);

/** @param {boolean} isOpen */
export function showSidebar(isOpen) {
  root.dataset.sidebar = isOpen ? "open" : "closed";
  toggle.ariaExpanded = String(isOpen);
  byId("main", HTMLElement).inert = isOpen && narrow.matches;
}

/** Returns whether it was open. */
export function closeDrawer() {
  if (!narrow.matches || root.dataset.sidebar !== "open") return false;
  showSidebar(false);
  toggle.focus();
  return true;
}

/** @param {string} theme */
function setTheme(theme) {
  root.dataset.theme = theme;
  themeButton.title = `Theme: ${theme}`;
}

toggle.addEventListener("click", () => {
  showSidebar(root.dataset.sidebar !== "open");
  if (narrow.matches) byId("new-chat", HTMLElement).focus();
});
byId("scrim", HTMLElement).addEventListener("click", closeDrawer);
byId("sidebar", HTMLElement).addEventListener("click", (event) => {
  if (targetOf(event, "a, #import, #export-all")) closeDrawer();
});
narrow.addEventListener("change", () => showSidebar(!narrow.matches));
themeButton.addEventListener("click", () => {
  const next = THEMES[THEMES.indexOf(root.dataset.theme ?? "") + 1] ?? "system";
  inBrowser.set("theme", next);
  setTheme(next);
  announce(themeButton.title);
});

showSidebar(!narrow.matches);
setTheme(inBrowser.getText("theme") || "system");
