// Open a collapsed block when the URL's fragment points at it.
addEventListener("DOMContentLoaded", () => {
  const target = document.getElementById(decodeURIComponent(location.hash.slice(1)));
  if (target?.tagName === "DETAILS") target.open = true;
});

// On a phone, the page's contents are in a drawer, which would cover the section that was chosen.
addEventListener("click", (event) => event.target.closest("a[href^='#']")?.closest("dialog")?.close());

// From file://, a browser displays a file instead of downloading it. So each download has a script
// beside it, which calls this function with the file's bytes.
function saveDownload(base64) {
  const link = document.createElement("a");
  link.download = document.currentScript.dataset.name;
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  link.href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
  link.click();
}

if (location.protocol === "file:") {
  DOCUMENTATION_OPTIONS.SHOW_SEARCH_SUMMARY = false; // Summaries need fetch(), which file:// blocks.

  addEventListener("click", (event) => {
    const link = event.target.closest("a.download");
    if (!link) return;
    event.preventDefault();
    const script = document.createElement("script");
    script.src = `${link.href}.js`;
    script.dataset.name = decodeURIComponent(link.href.split("/").pop());
    document.head.append(script);
  });
}
