// Each slide is scaled to the window, so nothing can run off it.
const slides = [...document.querySelectorAll(".slide")];

function fit() {
  for (const content of document.querySelectorAll(".slide > .content")) {
    const scale = Math.min(0.94 * innerWidth / content.offsetWidth, 0.92 * innerHeight / content.offsetHeight);
    content.style.transform = `translateX(-50%) scale(${scale})`;
  }
}

addEventListener("keydown", (event) => {
  const step = { ArrowRight: 1, ArrowDown: 1, PageDown: 1, " ": 1, ArrowLeft: -1, ArrowUp: -1, PageUp: -1 }[event.key];
  if (step) {
    event.preventDefault();
    slides[Math.round(scrollY / innerHeight) + step]?.scrollIntoView();
  }
});
for (const name of ["load", "resize", "toggle"]) addEventListener(name, fit, true);
