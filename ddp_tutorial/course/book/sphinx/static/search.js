// Open a search result at its best match. Sphinx highlights the words that ?highlight= names.
{
  const parameters = new URLSearchParams(location.search);
  const normalize = (text) => text.toLowerCase().replace(/\s+/g, " ").trim();

  const addQueryToLink = (link) => {
    const query = parameters.get("q");
    const common = new Set(stopwords);
    const words = splitQuery(normalize(query)).filter((word) => !common.has(word));
    // The index holds stems, so a page found by "hanging" may say only "hangs".
    const stems = words.map((word) => new Stemmer().stemWord(word));
    link.search = new URLSearchParams({ highlight: [...words, ...stems].join(" "), match: query });
    localStorage.removeItem("sphinx_highlight_terms"); // It would serve only one result.
  };

  const textUpTo = (mark, block) => {
    const range = new Range();
    range.setStart(block, 0);
    range.setEndAfter(mark);
    return normalize(range.toString());
  };

  // The first place that has the whole query, or else the first block with the most of its words.
  const bestMatch = (query) => {
    const section = document.getElementById(decodeURIComponent(location.hash.slice(1)));
    const scope = section?.querySelector(".highlighted") ? section : document.querySelector("article");
    const blocks = new Map();
    for (const mark of scope.querySelectorAll(".highlighted")) {
      const block = mark.closest("p, pre, li, td, h1, h2, h3, h4") ?? mark.parentElement;
      if (!blocks.has(block)) blocks.set(block, []);
      blocks.get(block).push(mark);
    }
    let best, mostWords = 0;
    for (const [block, marks] of blocks) {
      if (normalize(block.textContent).includes(query)) {
        return marks.find((mark) => textUpTo(mark, block).includes(query)) ?? marks.at(-1);
      }
      const words = new Set(marks.map((mark) => normalize(mark.textContent))).size;
      if (words > mostWords) [best, mostWords] = [marks[0], words];
    }
    return best;
  };

  const showMatch = () => {
    const mark = bestMatch(normalize(parameters.get("match")));
    for (let element = mark; element; element = element.parentElement) {
      if (element.tagName === "DETAILS") element.open = true;
    }
    mark?.scrollIntoView({ block: "center", behavior: "instant" });
  };

  // A link is pressed or focused before it is followed, also into a new tab.
  for (const type of ["pointerdown", "focusin", "click"]) {
    addEventListener(type, (event) => {
      const link = event.target.closest?.("#search-results li a");
      if (link) addQueryToLink(link);
    });
  }

  // Wait for the images, which move the text, and for Sphinx, which highlights after 10 ms.
  if (parameters.has("highlight") && parameters.has("match")) {
    addEventListener("load", () => setTimeout(showMatch, 20));
  }
}
