from streamlit.testing.v1 import AppTest


def page():
    import streamlit as st

    from perf.ui.kit import link

    link.begin("")
    st.text(link.select("phase", "Phase", {"gradient": "gradient", "step": "step"}))
    if not st.session_state.get("interrupted"):
        link.end()


def test_a_change_outlives_a_rerun_with_the_old_url_until_it_has_been_drawn():
    app = AppTest.from_function(page, default_timeout=60).run()
    app.session_state["interrupted"] = True
    app.selectbox[0].select("step").run()
    app.session_state["interrupted"] = False

    app.query_params.clear()
    assert app.run().text[0].value == "step"
    app.query_params.clear()
    assert app.run().text[0].value == "gradient"
