// The book keeps its choice of theme under this key, so that pages and slides agree.
function setTheme(mode) {
  const isDark = mode === "dark" || (mode !== "light" && matchMedia("(prefers-color-scheme: dark)").matches);
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
}

function switchTheme() {
  const other = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  localStorage.setItem("mode", other);
  setTheme(other);
}

// Fonts and outputs differ between machines, so each slide uses the largest font size that fits.
// A slide that is too long even at the smallest size scrolls.
function fitSlides() {
  for (const sheet of document.querySelectorAll(".sheet")) {
    for (let size = 32; size >= 24; size--) {
      sheet.style.fontSize = `${size}px`;
      if (sheet.scrollHeight <= sheet.clientHeight && sheet.scrollWidth <= sheet.clientWidth) break;
    }
  }
}

setTheme(localStorage.getItem("mode"));
document.title = document.querySelector("h1, h2")?.textContent ?? document.title;

Reveal.initialize({
  width: 1280,
  height: 720,
  margin: 0,
  center: false,
  controls: false,
  transition: "none",
  hash: true,
  // The speaker view opens its previews with zero-based slide numbers.
  hashOneBasedIndex: !location.search.includes("receiver"),
  slideNumber: "c/t",
  viewDistance: 1000, // Only a slide that is laid out can be fitted.
  mobileViewDistance: 1000,
  scrollActivationWidth: null,
  plugins: [RevealNotes],
}).then(() => {
  Reveal.addKeyBinding({ keyCode: 84, key: "T", description: "Light or dark" }, switchTheme);
  fitSlides();
});
